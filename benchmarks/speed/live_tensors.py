"""Counts the bytes of the tensors that are alive, and can skip the arithmetic so that any size of model runs."""

import math
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

LEAST_SKIPPED = 1 << 18  # values in a tensor
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
FUSED_TOKENS = 4  # for no more, bitsandbytes' 4-bit product on a GPU unpacks nothing
_RESULTS = {}  # on the meta device, for each call; every block makes the same ones


class LiveTensors(TorchDispatchMode):
    """Counts what operators allocate, and so no mapped file.

    With `skipping`, an operator on large tensors only allocates its result, in pages that are never touched. Token ids,
    masks and scalars are computed as ever, so the code takes its real branches.
    """

    def __init__(self, skipping):
        super().__init__()
        self._skipping = skipping
        self._counted = set()
        self.live = self.peak = 0

    def peak_of(self, work):
        self.peak = self.live
        work()
        return self.peak

    def __torch_dispatch__(self, operator, _types, arguments=(), named=None):
        named = named or {}
        if operator.namespace == "dipaco":  # our own, whose steps count too
            with self:
                return torch._library.custom_ops.OPDEFS[operator.name()]._init_fn(*arguments, **named)
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE):  # whole where autograd is off
            with self:
                return operator._op_dk(COMPOSITE, *arguments, **named)
        given = _tensors((arguments, named))
        skipped = self._skipping and _is_skipped(operator, given)
        result = _allocated(operator, arguments, named) if skipped else operator(*arguments, **named)
        old = {each.untyped_storage()._cdata for each in given}
        for storage in (each.untyped_storage() for each in _tensors(result) if not each.is_meta):
            if storage._cdata not in old and storage._cdata not in self._counted:
                self._counted.add(storage._cdata)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._freed, storage._cdata, storage.nbytes())
        self.peak = max(self.peak, self.live + _scratch_bytes(operator, arguments))
        return result

    def _freed(self, key, size):
        self._counted.remove(key)
        self.live -= size


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _is_skipped(operator, given):
    if operator.is_view or operator in (torch.ops.aten.index.Tensor, torch.ops.aten._unsafe_view.default):
        return False
    large = (each.numel() >= LEAST_SKIPPED and each.dtype not in (torch.int64, torch.bool) for each in given)
    return operator is torch.ops.aten.mm.default or any(large)  # an adapter's small factors have a large product


def _allocated(operator, arguments, named):
    if operator._schema.is_mutable:
        return arguments[0] if operator._schema.returns else None
    if operator._schema.name == "aten::_to_copy":
        named = {**named, "device": "meta"}
    call = operator, repr([_layout(each) for each in tree_leaves((arguments, named))])
    if call not in _RESULTS:
        arguments, named = tree_map_only(torch.Tensor, lambda each: _like(each, "meta"), (arguments, named))
        _RESULTS[call] = operator(*arguments, **named)
    return tree_map_only(torch.Tensor, lambda each: _like(each, "cpu"), _RESULTS[call])


def _layout(value):
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value


def _like(tensor, device):
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return empty.zero_() if device == "cpu" and empty.numel() < LEAST_SKIPPED else empty


def _scratch_bytes(operator, arguments):
    """Return what an operator frees again before it returns."""
    if operator.name() != "bitsandbytes::gemm_4bit":
        return 0
    inputs, _, shape, *_ = arguments
    return math.prod(shape) * inputs.itemsize if inputs.numel() > FUSED_TOKENS * shape[1] else 0
