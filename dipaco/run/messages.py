"""What peers sign in a round: contributions, partial merges and commits, each merge bundled with its inputs' headers.

As text, a bundle is its own signed message and then each of its inputs in order, all joined by line breaks. The
message names its inputs by id, so its signature covers them too.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, TypeAlias, TypeVar

from pydantic import Field
from typing_extensions import TypeIs

from dipaco.run.cells import MAX_DEPTH
from dipaco.run.certificates import CertificateText
from dipaco.run.config import MAX_COMMIT_INPUTS
from dipaco.run.errors import Invalid
from dipaco.run.keys import Key
from dipaco.run.schema import Advisory, Count, Hash, Message, Name, Positive, Schema, on_the_wire
from dipaco.run.signed import Signed, kind_of, open_signed, reopen_signed, sign
from dipaco.run.store import Blob

Author = tuple[str, int]
"""A key and its lane."""
Loss = Annotated[float, Field(ge=0, le=1e6)]
Norm = Annotated[float, Field(ge=0, le=1e12)]
MergeWeights = tuple[Annotated[float, Field(ge=0, le=1)], ...]
"""What each input's payload is multiplied by."""


class Contribution(Message):
    """The header of one trainer's pseudo-gradient for one module. The payload is a separate blob."""

    KIND = "contribution"
    run: Hash
    module: Name
    lane: Count  # 0 in a swarm; under `train`, tells the organiser's trainers apart
    sequence: Positive
    incarnation: Annotated[Count, on_the_wire("life")]  # changes if its signer may have forgotten what it signed
    base: Hash  # the last commit that the trainer had applied
    base_round: Count
    revision: Count = 0
    path: Count
    steps: Positive
    tokens: Positive
    loss: Loss | None  # None on a volunteer's own text, of which it would tell too much
    worsening: bool = Field(default=False, exclude_if=lambda worse: not worse)  # that loss; only with `allow_local`
    held_out_loss: Loss | None = None  # of the trainer's own weights, now and then
    # With it, on adapters: that of the base alone, which differs with the bits that the trainer holds it in.
    base_loss: Loss | None = Field(default=None, exclude_if=lambda loss: loss is None)
    payload: Blob
    norm: Norm
    certificate: Annotated[CertificateText | None, on_the_wire("card")] = None  # until the log has it


def author_of(contribution: Signed[Contribution]) -> Author:
    return contribution.signer, contribution.body.lane


def incarnation_at(now: float) -> int:
    """Return the incarnation number of a process that starts at this time."""
    return int(now * 1_000_000)


class Partial(Message):
    """A cell's merge of some inputs, which a merge further up the tree takes as one input."""

    KIND = "partial"
    run: Hash
    module: Name
    inputs: tuple[Hash, ...] = Field(min_length=2, max_length=MAX_COMMIT_INPUTS)
    weights: MergeWeights
    payload: Blob
    norm: Norm


class Usual(Schema):
    """The tokens and the norm of an ordinary contribution, as of one commit."""

    tokens: Positive
    norm: float = Field(gt=0)
    best_norm: float = Field(gt=0)  # the highest that anyone gets from that many tokens
    rates: dict[int, float] = Field(default_factory=dict, exclude_if=lambda rates: not rates)  # of paths, where lower
    decay: float | None = Field(default=None, gt=0, exclude_if=lambda decay: decay is None)  # of the inner rate


class Commit(Message):
    """One outer step of one module."""

    KIND = "commit"
    run: Hash
    module: Name
    round: Positive
    parent: Hash
    rules: Positive = 1  # the version that it follows
    revision: Count = 0
    paths: Positive  # that the run had
    time_ms: Count
    incarnation: Annotated[Count, on_the_wire("life")]
    lock_step: bool
    checkpoint: bool = False  # of synchronous training: the update is the change itself, in float32
    inputs: tuple[Hash, ...] = Field(min_length=1, max_length=MAX_COMMIT_INPUTS)
    usual: Usual
    weights: MergeWeights
    update: Blob
    state: Blob  # its id is the module's digest
    certificate: Annotated[CertificateText | None, on_the_wire("card")] = None  # unless the run is open


class Head(Advisory):
    """A summary of a log's last commit, with all that fork choice reads."""

    commit: Hash
    round: Count
    completed_ms: Count | None = None  # when all of the module's paths had their tokens
    chain_weight: Annotated[Count, on_the_wire("merit")]  # the counted tokens, less those beyond a path's end
    tokens: Count
    digest: Hash


MAX_HEADER_CHARACTERS = 2500  # of a contribution, with its certificate
MAX_BUNDLE_CHARACTERS = 2_000_000
Merging = TypeVar("Merging", Commit, Partial)


@dataclass(frozen=True)
class Bundle(Signed[Merging]):
    """A signed merge with its inputs' headers. Every signature in it has been checked."""

    inputs: tuple["Input", ...] = field(compare=False, repr=False)
    contributions: tuple[Signed[Contribution], ...] = field(compare=False, repr=False)  # those in partial merges too
    payloads: frozenset[str] = field(compare=False, repr=False)  # the ids of theirs


Entry: TypeAlias = Bundle[Commit]
Input: TypeAlias = Signed[Contribution] | Bundle[Partial]


def is_entry(message: Input | Entry) -> TypeIs[Entry]:
    return isinstance(message.body, Commit)


def contributions_in(*inputs: Input) -> tuple[Signed[Contribution], ...]:
    """Return all contributions among these inputs, including those inside partial merges."""
    found: list[Signed[Contribution]] = []
    for each in inputs:
        found += each.contributions if isinstance(each, Bundle) else (each,)
    return tuple(found)


def partials_in(inputs: Iterable[Input]) -> Iterator[Bundle[Partial]]:
    """Yield all partial merges among these inputs, at any depth."""
    for each in inputs:
        if isinstance(each, Bundle):
            yield each
            yield from partials_in(each.inputs)


def sign_bundle(key: Key, body: Merging, inputs: tuple[Input, ...]) -> Bundle[Merging]:
    """Sign a commit or a partial merge, and bundle it with its inputs."""
    return _bundle(sign(key, body), inputs)


def open_commit(raw: str | bytes) -> Entry:
    """Parse a commit with its inputs and check every signature. Raise `Invalid` if any of it is unsound."""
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
    """Parse a commit without checking signatures. Use it only on text that has never left this process's memory."""
    messages = _messages(text)
    return _read_bundle(Commit, messages.pop(), messages, 0, checked=True)


@lru_cache(maxsize=64)  # offers are repeated
def open_input(text: str) -> Input:
    """Parse a contribution or a partial merge, and check every signature."""
    messages = _messages(text)
    found = _read_input(messages, 1)
    _require_end(messages)
    return found


def _messages(text: str) -> list[str]:
    """Split a bundle's text into its signed messages, last first, so that `pop` reads them in order."""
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
