"""A merge's signed header, together with the headers of all that went into it.

As text, a bundle is its own signed message and then each of its inputs in order, all joined by line breaks. The
message names its inputs by id, so its signature covers them too.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeAlias, TypeVar

from typing_extensions import TypeIs

from dipaco.run.cells import MAX_DEPTH
from dipaco.run.config import MAX_COMMIT_INPUTS
from dipaco.run.errors import Invalid
from dipaco.run.keys import Key
from dipaco.run.messages import Commit, Contribution, Partial
from dipaco.run.signed import Signed, kind_of, open_signed, reopen_signed, sign

MAX_HEADER_CHARACTERS = 2500  # of a contribution, with its card
MAX_BUNDLE_CHARACTERS = 2_000_000
Merging = TypeVar("Merging", Commit, Partial)


@dataclass(frozen=True)
class Bundle(Signed[Merging]):
    """Every signature in it has been checked."""

    inputs: tuple["Input", ...] = field(compare=False, repr=False)
    contributions: tuple[Signed[Contribution], ...] = field(compare=False, repr=False)  # those in partial merges too
    payloads: frozenset[str] = field(compare=False, repr=False)  # the ids of theirs


Entry: TypeAlias = Bundle[Commit]
Input: TypeAlias = Signed[Contribution] | Bundle[Partial]


def is_entry(message: Input | Entry) -> TypeIs[Entry]:
    return isinstance(message.body, Commit)


def contributions_in(*inputs: Input) -> tuple[Signed[Contribution], ...]:
    found: list[Signed[Contribution]] = []
    for each in inputs:
        found += each.contributions if isinstance(each, Bundle) else (each,)
    return tuple(found)


def partials_in(inputs: Iterable[Input]) -> Iterator[Bundle[Partial]]:
    for each in inputs:
        if isinstance(each, Bundle):
            yield each
            yield from partials_in(each.inputs)


def seal(key: Key, body: Merging, inputs: tuple[Input, ...]) -> Bundle[Merging]:
    return _bundle(sign(key, body), inputs)


def open_commit(raw: str | bytes) -> Entry:
    try:
        return _open_commit(raw.decode() if isinstance(raw, bytes) else raw)
    except UnicodeDecodeError:
        raise Invalid("not a signed commit") from None


@lru_cache(maxsize=16)  # several holders send the same one
def _open_commit(text: str) -> Entry:
    messages = _messages(text)
    entry = _read_bundle(Commit, messages.pop(), messages, 0)
    _require_end(messages)
    return entry


def reopen_commit(text: str) -> Entry:
    """Only for the text of an `Entry` that has never left this process's memory."""
    messages = _messages(text)
    return _read_bundle(Commit, messages.pop(), messages, 0, checked=True)


@lru_cache(maxsize=64)  # offers are repeated
def open_input(text: str) -> Input:
    messages = _messages(text)
    found = _read_input(messages, 1)
    _require_end(messages)
    return found


def _messages(text: str) -> list[str]:
    """Last first."""
    if len(text) > MAX_BUNDLE_CHARACTERS:
        raise Invalid(f"a merge of over {MAX_BUNDLE_CHARACTERS:,} characters")
    lines = text.split("\n")
    return ["\n".join(lines[start : start + 2]) for start in range(0, len(lines), 2)][::-1]


def _read_input(messages: list[str], depth: int, checked: bool = False) -> Input:
    if not messages:
        raise Invalid("a merge without all of its inputs")
    text = messages.pop()
    if kind_of(text) == Partial.KIND:
        return _read_bundle(Partial, text, messages, depth, checked)
    if len(text) > MAX_HEADER_CHARACTERS:
        raise Invalid(f"a contribution of over {MAX_HEADER_CHARACTERS:,} characters")
    return (reopen_signed if checked else open_signed)(Contribution, text)


def _read_bundle(
    schema: type[Merging], text: str, messages: list[str], depth: int, checked: bool = False
) -> Bundle[Merging]:
    if depth > 2 * MAX_DEPTH:
        raise Invalid("a merge that is nested too deeply")
    signed = (reopen_signed if checked else open_signed)(schema, text)
    return _bundle(signed, tuple(_read_input(messages, depth + 1, checked) for _ in signed.body.inputs))


def _bundle(signed: Signed[Merging], inputs: tuple[Input, ...]) -> Bundle[Merging]:
    if signed.body.inputs != tuple(each.id for each in inputs) or len(signed.body.weights) != len(inputs):
        raise Invalid("a merge with other inputs than it names")
    contributions = contributions_in(*inputs)
    if len(contributions) > MAX_COMMIT_INPUTS:
        raise Invalid(f"a merge of over {MAX_COMMIT_INPUTS:,} contributions")
    text = "\n".join([signed.text, *(each.text for each in inputs)])
    payloads = frozenset(each.body.payload.id for each in contributions)
    return Bundle(signed.id, signed.signer, signed.body, text, inputs, contributions, payloads)


def _require_end(messages: list[str]) -> None:
    if messages:
        raise Invalid("a signed message with more text after it")
