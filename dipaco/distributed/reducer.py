"""Sums each module's gradients over the ranks that hold it, while the backward pass is still going.

A module has one flat float32 buffer. Its parameters' `.grad` are views into it, last parameter first, and its final
value counts the tokens that passed through the module. A bucket is a stretch of that buffer, summed in place.

All ranks send their buckets in one order, which they agree on at the start. So however the groups overlap, the
earliest bucket that anyone waits for is one that all its holders can send.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from dipaco.distributed.collectives import Communicator, OptionalGroup

BUCKET_BYTES = 25 << 20
VALUES_IN_A_NORM = 1 << 24  # bounds its rounding


@dataclass(frozen=True)
class ModuleReplicas:
    """A module, under a name that all ranks use, and the group that holds it."""

    module: str
    group: OptionalGroup = None


@dataclass
class _Bucket:
    name: str
    group: dist.ProcessGroup
    values: torch.Tensor
    parameters: frozenset[torch.Tensor]
    ready_at: float  # as a share of the backward pass
    awaited: set[torch.Tensor] = field(default_factory=set)
    sending: dist.Work | None = None


class _Module:
    def __init__(self, replicas: ModuleReplicas, parameters: list[torch.Tensor]) -> None:
        sizes = [each.numel() for each in parameters]
        self.name, self.parameters = replicas.module, parameters
        self.group = replicas.group if replicas.group and replicas.group.size() > 1 else None
        self.buffer = torch.zeros(sum(sizes) + 1, dtype=torch.float32, device=parameters[0].device)
        self.gradients, self.tokens = self.buffer[:-1], self.buffer[-1]
        for parameter, view in zip(parameters, self.gradients.split(sizes), strict=True):
            parameter.grad = None
            parameter.grad_dtype = torch.float32
            parameter.grad = view.view(parameter.shape)

    def buckets(self, ready_at: Mapping[torch.Tensor, float], least_bytes: int) -> Iterator[_Bucket]:
        start, end, members = 0, 0, []
        for parameter in self.parameters:
            members.append(parameter)
            is_last = parameter is self.parameters[-1]
            end += parameter.numel() + is_last
            if self.group and (is_last or 4 * (end - start) >= least_bytes):
                name, values = f"{self.name}[{start}:{end}]", self.buffer[start:end]
                yield _Bucket(name, self.group, values, frozenset(members), ready_at[parameter])
                start, members = end, []


class Reducer:
    """All-reduces gradients in buckets, as DDP does, but each module over its own group of ranks.

    A step is `clear`, then `count` and a backward pass for each micro-batch, then `finish`, and perhaps `clip`. Losses
    are sums over tokens. All passes but the last go under `no_sync`. A rank without tokens makes none.
    """

    def __init__(
        self,
        replicas: Mapping[torch.Tensor, ModuleReplicas],
        everyone: OptionalGroup = None,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        """Build it on all ranks of `everyone` together. Parameters come in the order of the forward pass."""
        ready_at = {each: position / len(replicas) for position, each in enumerate(reversed(list(replicas)))}
        members = defaultdict(list)
        for parameter in ready_at:
            members[replicas[parameter]].append(parameter)
        self._modules = {each.module: _Module(each, parameters) for each, parameters in members.items()}
        if len(self._modules) < len(members):
            raise ValueError("All parameters of a module must have the same group.")
        self.everyone = Communicator(everyone, next(iter(replicas)).device)
        buckets = [each for module in self._modules.values() for each in module.buckets(ready_at, bucket_bytes)]
        self._buckets = _in_agreed_order(buckets, self.everyone)
        self._bucket_of = {parameter: bucket for bucket in buckets for parameter in bucket.parameters}
        self._views = {parameter: parameter.grad for parameter in self._bucket_of}
        self._hooks = [each.register_post_accumulate_grad_hook(self._on_gradient) for each in self._bucket_of]
        self._syncing, self._sent = True, 0
        self.clear()

    @property
    def has_sent(self) -> bool:
        """Whether a bucket of this step has gone. The step can't then begin again, as other ranks depend on it."""
        return self._sent > 0

    def clear(self) -> None:
        if self.has_sent:
            raise RuntimeError("Gradients are being summed. Call `finish` before `clear`.")
        for module in self._modules.values():
            module.buffer.zero_()
        for bucket in self._buckets:
            bucket.awaited.update(bucket.parameters)

    def count(self, tokens: int, modules: Iterable[str] | None = None) -> None:
        """Count the tokens that are about to pass through these modules; by default, through all."""
        if self.has_sent:
            raise RuntimeError("Tokens must be counted before the last backward pass.")
        for name in self._modules if modules is None else modules:
            self._modules[name].tokens.add_(tokens)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def done_with(self, parameters: Iterable[torch.Tensor]) -> None:
        """Mark parameters that the last pass won't reach, or their buckets and all later ones wait for `finish`."""
        for parameter in parameters if self._syncing else ():
            if bucket := self._bucket_of.get(parameter):
                bucket.awaited.discard(parameter)

    def finish(self, weight: torch.Tensor | float = 1.0) -> None:
        """Wait for the sums, and make each gradient the mean over its module's tokens. `weight` is the loss scale."""
        for bucket in self._buckets:
            bucket.awaited.clear()
        self._send_what_is_ready()
        for bucket in self._buckets:
            assert bucket.sending
            bucket.sending.wait()
            bucket.sending = None
        self._sent = 0
        for module in self._modules.values():
            module.gradients.div_(module.tokens.clamp(min=1) * weight)

    def clip(self, most: float) -> torch.Tensor:
        """Clip by the norm of the whole model, in which each module counts once. Every rank returns that norm."""
        modules = list(self._modules.values())
        ours = [each for each in modules if each.group is None or each.group.rank() == 0]
        pieces = [piece for each in ours for piece in each.gradients.split(VALUES_IN_A_NORM)]
        square = torch.nn.utils.get_total_norm(pieces).square() if pieces else modules[0].buffer.new_zeros(())
        norm = self.everyone.all_reduce(square).sqrt()
        factor = (most / (norm + 1e-6)).clamp_(max=1)
        for module in modules:
            module.gradients.mul_(factor)
        return norm

    def zero_what_overflowed(self) -> None:
        for module in self._modules.values():
            module.gradients.nan_to_num_(0)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        bucket = self._bucket_of[parameter]
        if parameter.grad is not self._views[parameter]:
            raise RuntimeError(f"A gradient of {bucket.name} has left its bucket. Call `clear`, never `zero_grad`.")
        if bucket.sending:
            raise RuntimeError(f"A gradient came after {bucket.name} was sent. Put earlier passes under `no_sync`.")
        if self._syncing:
            bucket.awaited.discard(parameter)
            self._send_what_is_ready()

    def _send_what_is_ready(self) -> None:
        while self._sent < len(self._buckets) and not (bucket := self._buckets[self._sent]).awaited:
            bucket.sending = dist.all_reduce(bucket.values, group=bucket.group, async_op=True)
            self._sent += 1


def _in_agreed_order(buckets: list[_Bucket], everyone: Communicator) -> list[_Bucket]:
    """Sort buckets in the same order on every rank: by when their last holder has them ready."""
    claims = defaultdict(list)
    for theirs in everyone.gather([(each.name, each.ready_at, each.group.size()) for each in buckets]):
        for name, ready_at, holders in theirs:
            claims[name].append((ready_at, holders))
    for name, made in claims.items():
        if any(holders != len(made) for _, holders in made):
            raise ValueError(f"The ranks disagree about {name}: {len(made)} have it, for a group of {made[0][1]}.")
    return sorted(buckets, key=lambda each: (max(claims[each.name]), each.name))
