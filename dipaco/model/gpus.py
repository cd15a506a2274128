"""What each kind of GPU is good at, from what it reports. Nothing here touches one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

# The chips TU116 and TU117 report the same capability as the RTX 20 series, so only their names tell.
_NO_TENSOR_CORES = re.compile(r"GTX 16|MX ?[45]50|CMP 30HX|\bT(400|5[05]0|600|1[02]00|2000)\b")
_AMD_BFLOAT16 = re.compile(r"gfx(908|90a|9[45].|1[1-9]..)")  # CDNA, and RDNA from 3 on
_AMD_FLOAT16 = re.compile(r"gfx(906|103.)")  # Vega 20 and RDNA 2
_AMD_FUSED_ATTENTION = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")  # those that torch 2.13 enables unasked
_AMPERE, _VOLTA = 80, 70


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str  # sm_86 or gfx1030; empty if the driver is too old to say

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def precision(self) -> torch.dtype:
        """The fastest for matrix products. torch says that bfloat16 works wherever it can emulate it."""
        if self.is_amd:
            if _AMD_BFLOAT16.fullmatch(self.architecture):
                return torch.bfloat16
            return torch.float16 if _AMD_FLOAT16.fullmatch(self.architecture) else torch.float32
        if self._capability >= _AMPERE:
            return torch.bfloat16
        return torch.float16 if self._capability >= _VOLTA and not _NO_TENSOR_CORES.search(self.name) else torch.float32

    @property
    def has_triton(self) -> bool:
        return self.is_amd or self._capability >= _VOLTA

    def has_flash_attention(self, precision: torch.dtype) -> bool:
        """The only fused kernel that lets heads share their keys and values."""
        new_enough = self.architecture in _AMD_FUSED_ATTENTION if self.is_amd else self._capability >= _AMPERE
        return new_enough and precision != torch.float32

    def fuses_attention(self, precision: torch.dtype, head_width: int) -> bool:
        """Given as many keys as queries. Otherwise torch's math kernel keeps every score."""
        if self.is_amd:
            return self.architecture in _AMD_FUSED_ATTENTION and head_width <= 256
        aligned = head_width * precision.itemsize % 16 == 0
        return aligned or (self.has_flash_attention(precision) and head_width <= 192)

    def runs(self, kernels: Sequence[str]) -> bool:
        """Any of these, named as by `torch.cuda.get_arch_list`."""
        if self.is_amd:
            targets = [each.partition(":")[0] for each in kernels]
            families = tuple(each.removesuffix("-generic").replace("-", "") for each in targets if "generic" in each)
            return self.architecture in targets or self.architecture.startswith(families)
        # A binary runs on later cards of its generation. The driver compiles PTX for any later card.
        return any(
            int(built) <= self._capability and (kind == "compute" or int(built) // 10 == self._capability // 10)
            for kind, built in re.findall(r"(sm|compute)_(\d+)", " ".join(kernels))
        )

    @property
    def _capability(self) -> int:
        return int(self.architecture.removeprefix("sm_") or 0)
