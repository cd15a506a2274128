"""Small messages among a group of ranks. torch's own helpers for that use pickle."""

import json
from typing import Any

import torch
import torch.distributed as dist

OptionalGroup = dist.ProcessGroup | None
"""None is this rank alone."""

CPU = torch.device("cpu")


class Communicator:
    """Collectives for one group, which may be a single rank. Every member makes the same calls in the same order."""

    def __init__(self, group: OptionalGroup, device: torch.device = CPU) -> None:
        self.group = group
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self._device = device

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order. Values travel as JSON."""
        text = json.dumps(value).encode()
        if self.group is None:
            return [json.loads(text)]
        longest = torch.tensor([len(text)], device=self._device)
        dist.all_reduce(longest, dist.ReduceOp.MAX, self.group)
        ours = as_tensor(text, int(longest)).to(self._device)
        all_texts = [torch.empty_like(ours) for _ in range(self.size)]
        dist.all_gather(all_texts, ours, self.group)
        return [json.loads(as_bytes(each)) for each in all_texts]

    def broadcast_json(self, value: Any = None) -> Any:
        """Return the first rank's value."""
        text = json.dumps(value).encode() if self.rank == 0 else b""
        length = int(self.broadcast(torch.tensor([len(text)], device=self._device)))
        return json.loads(as_bytes(self.broadcast(as_tensor(text, length).to(self._device))))

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Fill the tensor with the first rank's values, and return it."""
        if self.group:
            dist.broadcast(tensor, group=self.group, group_src=0)
        return tensor

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum the tensor over the ranks in place, and return it."""
        if self.group:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1, device=self._device)).item()


def as_tensor(text: bytes, length: int) -> torch.Tensor:
    """Return JSON text as a tensor, padded with spaces, which JSON ignores."""
    return torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
