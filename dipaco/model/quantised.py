"""Frozen weights in 16, 8 or 4 bits, and the linear layer that computes with them.

Only the weights are rounded, never the activations, as probes read small differences. A weight is unpacked for each
product, and again for the backward pass, so no wider copy of it is kept.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from dipaco.run.base_model import Bits

UNPACKED_AT_ONCE = 1 << 26  # values; a large model's head would take gigabytes


class Packed(nn.Module):
    """One frozen tensor. It is empty until `hold`."""

    def __init__(self, bits: Bits) -> None:
        super().__init__()
        self.bits = bits
        self.values = torch.empty(0)
        self.scales: Any = None

    def hold(self, weight: torch.Tensor, device: torch.device) -> None:
        """Take a 16-bit tensor. On a CPU and at 16 bits, it stays where it is, which may be a mapped file."""
        self.shape = weight.shape
        if self.bits == 16:
            self.values = weight.to(device)
            return
        from bitsandbytes import functional as quantising  # takes seconds

        if self.bits == 4:
            self.values, self.scales = quantising.quantize_4bit(
                weight.contiguous().to(device), quant_type="nf4", compress_statistics=True
            )
        else:  # with a scale for each row
            pieces = [
                quantising.int8_vectorwise_quant(each.contiguous().to(device, torch.float16))
                for each in _in_pieces(weight.flatten(0, -2))
            ]
            self.values = torch.cat([values for values, _, _ in pieces])
            self.scales = torch.cat([largest for _, largest, _ in pieces])[:, None] / 127

    def unpack(self, dtype: torch.dtype, rows: slice = slice(None)) -> torch.Tensor:
        """Return some rows of a matrix, or of a stack of matrices taken as one."""
        if self.bits == 16:
            return self.values.flatten(0, -2)[rows].to(dtype)
        if self.bits == 8:
            return self.values[rows].to(dtype).mul_(self.scales[rows])
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.values, self.scales).view(-1, self.shape[-1])[rows].to(dtype)

    def forward(self, _placeholder: torch.Tensor) -> torch.Tensor:
        """Return the whole tensor, as a parametrization of a layer that reads its weight itself."""
        return self.unpack(torch.float32).view(self.shape)

    def row_ranges(self) -> list[slice]:
        at_once = self.shape[0] if self.bits == 4 else max(1, UNPACKED_AT_ONCE // self.shape[1])
        return [slice(first, first + at_once) for first in range(0, self.shape[0], at_once)]


def _in_pieces(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(matrix, max(1, UNPACKED_AT_ONCE // matrix.shape[1]))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, packed: Packed) -> torch.Tensor:
        context.packed = packed
        parts = [functional.linear(inputs, packed.unpack(inputs.dtype, rows)) for rows in packed.row_ranges()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        packed = context.packed
        parts = (gradient[..., rows] @ packed.unpack(gradient.dtype, rows) for rows in packed.row_ranges())
        return sum(parts, next(parts)), None


class FrozenLinear(nn.Module):
    """A linear layer over a `Packed` weight, shaped (outputs, inputs)."""

    def __init__(self, bits: Bits) -> None:
        super().__init__()
        self.packed = Packed(bits)
        self.bias: torch.Tensor | None = None

    @property
    def weight(self) -> torch.Tensor:
        """For the few families that read it themselves."""
        return self.packed.unpack(torch.float32)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        kind = inputs.device.type
        inputs = inputs.to(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32)
        outputs: torch.Tensor = _Product.apply(inputs, self.packed)  # type: ignore[no-untyped-call]
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)
