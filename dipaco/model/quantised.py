"""Frozen weights in 16, 8 or 4 bits, and the linear layer that computes with them.

Outside generation only the weights are rounded, never the activations, as probes read small differences. A weight is
unpacked for each product, and again for the backward pass, so no wider copy of it is kept.
"""

from copy import copy
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from dipaco.model.hub_kernels import import_bitsandbytes
from dipaco.run.base_model import Bits
from dipaco.run.footprint import UNPACKED_AT_ONCE


class Packed(nn.Module):
    """One frozen tensor. It is empty until `hold`."""

    def __init__(self, bits: Bits) -> None:
        super().__init__()
        self.bits = bits
        self.values = torch.empty(0)
        self._scales: torch.Tensor | None = None  # in 8 bits, of each row
        self._states: dict[torch.dtype, Any] = {}  # in 4 bits, what bitsandbytes needs to unpack to each dtype

    def hold(self, weight: torch.Tensor, device: torch.device) -> None:
        """Take a 16-bit tensor. On a CPU and at 16 bits, it stays where it is, which may be a mapped file."""
        self.shape = weight.shape
        if self.bits == 16:
            self.values = weight.flatten(0, -2).to(device)
        elif self.bits == 8:
            self._hold_in_8_bits(weight.flatten(0, -2), device)
        else:
            self._hold_in_4_bits(weight.flatten(0, -2), device)

    def _hold_in_8_bits(self, matrix: torch.Tensor, device: torch.device) -> None:
        import_bitsandbytes()  # takes seconds
        from bitsandbytes.functional import int8_vectorwise_quant

        self.values = torch.empty(matrix.shape, dtype=torch.int8, device=device)
        self._scales = torch.empty((len(matrix), 1), device=device)
        for rows in _row_ranges(matrix, torch.int8):
            self.values[rows], largest, _ = int8_vectorwise_quant(matrix[rows].contiguous().to(device, torch.float16))
            self._scales[rows, 0] = largest / 127

    def _hold_in_4_bits(self, matrix: torch.Tensor, device: torch.device) -> None:
        import_bitsandbytes()
        from bitsandbytes.functional import quantize_4bit

        self.values, state = quantize_4bit(matrix.contiguous().to(device), quant_type="nf4", compress_statistics=True)
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            self._states[dtype] = copy(state)
            self._states[dtype].dtype = dtype

    def unpack(self, dtype: torch.dtype) -> torch.Tensor:
        """Return the matrix, or a stack of matrices taken as one."""
        if self.bits == 4:
            from bitsandbytes.functional import dequantize_4bit

            return dequantize_4bit(self.values, self._states[dtype])
        return _unpacked(self.values, self._scales, slice(None), dtype)

    def forward(self, _placeholder: torch.Tensor) -> torch.Tensor:
        """Return the whole tensor, as a parametrization of a layer that reads its weight itself."""
        return self.unpack(torch.float32).view(self.shape)

    def outputs_for(self, inputs: torch.Tensor) -> torch.Tensor:
        values, dtype = self.values, inputs.dtype
        if self.bits == 4:  # for a few tokens on a GPU, as in `generate`, this unpacks nothing
            from bitsandbytes.autograd._functions import matmul_4bit

            outputs: torch.Tensor = matmul_4bit(inputs, values, self._states[dtype])
            return outputs
        parts = [
            functional.linear(inputs, _unpacked(values, self._scales, rows, dtype))
            for rows in _row_ranges(values, dtype)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def input_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        if self.bits == 4:
            return gradient @ self.unpack(gradient.dtype)
        found: torch.Tensor = _input_gradient(gradient, self.values, self._scales)
        return found


def _row_ranges(matrix: torch.Tensor, dtype: torch.dtype) -> list[slice]:
    """Return the pieces in which to convert a matrix."""
    at_once = len(matrix) if matrix.dtype == dtype else max(1, UNPACKED_AT_ONCE // matrix.shape[1])
    return [slice(first, first + at_once) for first in range(0, len(matrix), at_once)]


def _unpacked(values: torch.Tensor, scales: torch.Tensor | None, rows: slice, dtype: torch.dtype) -> torch.Tensor:
    return values[rows].to(dtype) if scales is None else values[rows].to(dtype).mul_(scales[rows])


# An operator, as the compiler would otherwise see the forward pass's unpacking again, and keep its result till now.
@torch.library.custom_op("dipaco::input_gradient", mutates_args=())
def _input_gradient(gradient: torch.Tensor, values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    dtype = gradient.dtype
    parts = (gradient[..., rows] @ _unpacked(values, scales, rows, dtype) for rows in _row_ranges(values, dtype))
    return sum(parts, next(parts)).contiguous()


@_input_gradient.register_fake
def _empty_input_gradient(gradient: torch.Tensor, values: torch.Tensor, _scales: torch.Tensor | None) -> torch.Tensor:
    return gradient.new_empty((*gradient.shape[:-1], values.shape[1]))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, packed: Packed) -> torch.Tensor:
        context.packed = packed
        return packed.outputs_for(inputs)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.packed.input_gradient(gradient), None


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
        packed, kind = self.packed, inputs.device.type
        is_generating = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()  # it can't be traced
        if packed.bits == 16 and is_generating and inputs.numel() == inputs.shape[-1]:
            # One token of generation. Widening the weights would take several times as long as its product.
            outputs = functional.linear(inputs.to(packed.values.dtype), packed.values).float()
        else:
            inputs = inputs.to(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32)
            outputs = _Product.apply(inputs, packed)  # type: ignore[no-untyped-call]
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)
