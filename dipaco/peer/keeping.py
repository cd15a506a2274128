"""Which modules and files a node keeps for others: a pure function of who is live."""

from collections.abc import Mapping, Sequence

from dipaco.run.schema import hash_of

COPIES = 3


def keepers_of(item: str, volunteers: Sequence[str], has_bootstrap: bool) -> list[str]:
    """By rendezvous hash, so that one peer's coming or going moves few items.

    Bootstrap nodes keep everything, but count as one copy however many they are, since one person may run them all.
    """
    return sorted(volunteers, key=lambda peer: hash_of(item, peer))[: COPIES - has_bootstrap]


def within_budget(sizes: Mapping[str, int], budget: int) -> list[str]:
    """As many items as fit, in the order given."""
    chosen = []
    for item, size in sizes.items():
        if size <= budget:
            chosen.append(item)
            budget -= size
    return chosen
