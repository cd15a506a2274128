"""Four real ranks must get the gradients that one process gets from the joined batch."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dipaco.distributed.groups import Speeds, divide
from dipaco.distributed.reducer import ModuleReplicas, Reducer
from tests.support.ranks import call_on_ranks

# Groups of 4, 3, 2 and 1 ranks. They overlap, and rank 1 passes through two of them in the other order.
ROUTES = [("all", "three", "low"), ("all", "low", "three"), ("all", "three", "high"), ("all", "alone", "high")]
HOLDERS = {name: [rank for rank, route in enumerate(ROUTES) if name in route] for route in ROUTES for name in route}
WIDTH, MOST_NORM = 6, 0.01


@dataclass(frozen=True)
class Case:
    tokens: tuple = ((5,), (5,), (5,), (5,))  # of each rank's micro-batches
    dtype: torch.dtype = torch.float32
    bucket_bytes: int = 100
    how: str = "plain"


CASES = {
    "even": Case(),
    "uneven": Case(((1,), (9,), (4,), (20,))),
    "a rank with none": Case(((3,), (), (7,), (2,))),
    "a module with none": Case(((3,), (4,), (7,), ())),
    "accumulated": Case(((3, 1, 2), (4,), (7, 7), (2, 9))),
    "one bucket each": Case(bucket_bytes=1 << 20),
    "checkpointed": Case(how="checkpointed"),
    "compiled": Case(((3, 3), (3,), (3,), (3,)), how="compiled"),
    "bfloat16": Case(((2,) * 40, (9,), (4,), (20,)), torch.bfloat16),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.unused, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.tied = nn.Linear(WIDTH, WIDTH)
        self.tied.weight = self.first.weight

    def forward(self, states):
        return self.last(self.tied(self.first(states).tanh()).tanh())


def blocks_of(case):
    torch.manual_seed(0)
    return {name: Block().to(case.dtype) for name in HOLDERS}


def batches_of(case, rank):
    numbers = torch.Generator().manual_seed(rank)
    return [torch.randn(count, WIDTH, generator=numbers).to(case.dtype) for count in case.tokens[rank]]


def summed_loss(blocks, rank, states, how="plain"):
    for block in map(blocks.get, ROUTES[rank]):
        if how == "checkpointed":
            states = checkpoint(block, states, use_reentrant=False)
        else:
            states = (torch.compile(block, backend="aot_eager", fullgraph=True) if how == "compiled" else block)(states)
    return states.float().square().sum()


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors]).numpy()


def reducer_for(world, blocks, bucket_bytes):
    groups = {name: world.group(ranks) for name, ranks in HOLDERS.items()}
    ours = {
        each: ModuleReplicas(name, groups[name]) for name in ROUTES[world.rank] for each in blocks[name].parameters()
    }
    return Reducer(ours, world.group(range(world.size)), bucket_bytes)


def run_case(world, case):
    blocks = blocks_of(case)
    reducer, batches = reducer_for(world, blocks, case.bucket_bytes), batches_of(case, world.rank)
    for _ in range(2):  # nothing of one step may reach the next
        reducer.clear()
        for batch in batches:
            reducer.count(len(batch))
            with nullcontext() if batch is batches[-1] else reducer.no_sync():
                (4 * summed_loss(blocks, world.rank, batch, case.how)).backward()
        reducer.finish(weight=4)

    def gradients():
        return {name: flat(each.grad for each in blocks[name].parameters()) for name in ROUTES[world.rank]}

    return gradients(), reducer.clip(MOST_NORM).item(), gradients()


def watch_a_step(world):
    blocks = blocks_of(case := Case())
    reducer, (batch,) = reducer_for(world, blocks, case.bucket_bytes), batches_of(case, world.rank)
    buffers = {
        each.grad.untyped_storage().data_ptr() for name in ROUTES[world.rank] for each in blocks[name].parameters()
    }
    seen = {}
    with patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as sent:
        reducer.count(len(batch))
        with reducer.no_sync():
            summed_loss(blocks, world.rank, batch).backward()
        seen["under no_sync"] = sent.call_count
        reducer.done_with(each for block in blocks.values() for each in block.unused.parameters())
        summed_loss(blocks, world.rank, batch).backward()
        seen["before finish"] = sent.call_count
        with pytest.raises(RuntimeError, match="Put earlier passes under `no_sync`"):
            blocks["all"].last.bias.sum().backward()
        reducer.finish()
    seen |= {"in all": sent.call_count, "values": sum(call.args[0].numel() for call in sent.call_args_list)}
    seen["in place"] = {call.args[0].untyped_storage().data_ptr() for call in sent.call_args_list} <= buffers
    blocks["all"].zero_grad()
    with pytest.raises(RuntimeError, match="has left its bucket"):
        blocks["all"].last.bias.sum().backward()
    with pytest.raises(ValueError, match="The ranks disagree about"):
        everyone = world.group(range(world.size))
        Reducer({nn.Parameter(torch.zeros(3 + (world.rank == 2))): ModuleReplicas("unlike", everyone)}, everyone)
    return seen


def run_all(world):
    return {name: run_case(world, case) for name, case in CASES.items()} | {"watched": watch_a_step(world)}


@pytest.fixture(scope="module")
def ranks():
    return call_on_ranks(len(ROUTES), run_all)


def in_one_process(case):
    """In bfloat16 a gradient depends on its batch's shape, so those are taken one by one, and summed exactly."""
    blocks, tokens = blocks_of(case), Counter()
    for block in blocks.values():
        block.tied.weight.grad_dtype = torch.float32  # for the sum of its two uses
    sums = {name: np.zeros(sum(each.numel() for each in block.parameters())) for name, block in blocks.items()}
    for rank, route in enumerate(ROUTES):
        batches = batches_of(case, rank)
        for batch in [torch.cat(batches)] if batches and case.dtype == torch.float32 else batches:
            loss = summed_loss(blocks, rank, batch)
            for name in route:
                found = torch.autograd.grad(
                    loss, [*blocks[name].parameters()], retain_graph=True, materialize_grads=True
                )
                sums[name] += flat(each.double() for each in found)
                tokens[name] += len(batch)
    return {name: each / max(1, tokens[name]) for name, each in sums.items()}


def test_every_holder_gets_the_mean_over_its_modules_tokens_and_all_clip_alike(ranks):
    """One test for all cases, as each test worker would start the ranks again."""
    for title, case in CASES.items():
        expected, results = in_one_process(case), [each[title] for each in ranks]
        norm = np.linalg.norm(np.concatenate(list(expected.values())))
        assert norm > MOST_NORM and {found for _, found, _ in results} == {results[0][1]}, title
        for means, _, clipped in results:
            for name in means:
                assert means[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6), (title, name)
                assert clipped[name] == pytest.approx(expected[name] * MOST_NORM / norm, rel=1e-4, abs=1e-8), title
                assert np.array_equal(clipped[name], results[HOLDERS[name][0]][2][name]), (title, name)
    size = 1 + sum(each.numel() for each in Block().parameters())
    for route, seen in zip(ROUTES, (each["watched"] for each in ranks), strict=True):
        assert seen["under no_sync"] == 0 < seen["before finish"] == seen["in all"] and seen["in place"]
        assert seen["values"] == size * sum(len(HOLDERS[name]) > 1 for name in route)


@pytest.mark.parametrize(
    ("sequences", "speeds", "least", "shares"),
    [(8, [1, 1, 1], 0, [3, 3, 2]), (8, [1, 3], 0, [2, 6]), (8, [1, 100], 0, [0, 8]), (8, [1, 100], 1, [1, 7])],
)
def test_shares_follow_speeds(sequences, speeds, least, shares):
    assert divide(sequences, speeds, least) == shares


def test_one_slow_step_moves_no_share_and_a_rank_without_readings_counts_as_typical():
    speeds = Speeds(3)
    for readings in ([10, 20, 0], [0.1, 20, 0], [10, 20, 0]):
        speeds.note(readings)
    assert speeds.now() == [10, 20, 15]
