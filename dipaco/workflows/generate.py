"""Continues a text or answers a conversation, with the path that the router chooses."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

import numpy as np

from dipaco.data.conversation import Conversation
from dipaco.data.template_process import Refused
from dipaco.data.tokenizer import Tokenizer, Tokens
from dipaco.model.sampling import Sampling, sample
from dipaco.routing.routed_model import RoutedModel
from dipaco.routing.scoring import REMEMBERED_TOKENS
from dipaco.run.errors import DipacoError, Missing, plain
from dipaco.run.token_marks import has_marks, ids_of
from dipaco.run.topology import Topology

logger = logging.getLogger(__name__)
PATHS_SHOWN = 8
TEXT_TOKENS, ANSWER_TOKENS = 64, 512  # by default; an answer ends by itself


class BadPrompt(DipacoError):
    """The prompt is at fault, and not the run."""


@dataclass
class Continuation:
    """A text that is being written. Its fields follow the pieces that have been read."""

    paths: list[int]  # that have written, in turn
    pieces: Iterator[str] = field(init=False)  # sampled when asked for, so read them before another path is loaded
    tokens: int = 0
    finish_reason: Literal["stop", "length"] = "stop"


def continue_text(
    routed: RoutedModel,
    prompt: str,
    tokens: int,
    sampling: Sampling | None = None,
    path: int | None = None,
    chat: bool = False,
) -> Continuation:
    """Sample a prompt's continuation. With `chat`, the prompt is a user's turn, and the continuation is the answer."""
    encoded = encode_prompt(routed.tokenizer, Conversation([{"role": "user", "content": prompt}]) if chat else prompt)
    return continue_tokens(routed, encoded, tokens, sampling or Sampling(), path)


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> Tokens:
    """Tokenize a text, or a `Conversation` with the header of the next answer."""
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise BadPrompt("The prompt is not UTF-8 text. Type it again, in a terminal that is set to UTF-8.")
    if not isinstance(prompt, Conversation):
        if len(encoded := tokenizer.encode([prompt])[0]):
            return encoded
    elif prompt.strip():
        try:
            return tokenizer.chat.encode(prompt, prompt=True)
        except Refused as error:
            raise BadPrompt(
                f"The chat template refuses the prompt ({plain(str(error))}). Give turns that it takes, or plain text."
            ) from None
    raise BadPrompt("The prompt is empty, and there is nothing to continue. Give a few words.")


def first_path(routed: RoutedModel, prompt: Tokens) -> int:
    """Return the router's choice for a prompt. For a conversation, that follows from the user's first words."""
    if len(routed.path_names) == 1:
        return 0
    return routed.route([prompt[-REMEMBERED_TOKENS:] if _is_routed_anew(routed, prompt) else prompt])[0]


def _is_routed_anew(routed: RoutedModel, prompt: Tokens) -> bool:
    return routed.reads_all and len(routed.path_names) > 1 and not has_marks(prompt)


def continue_tokens(
    routed: RoutedModel,
    prompt: Tokens,
    tokens: int,
    sampling: Sampling,
    path: int | None = None,
    stop: Sequence[str] = (),
    is_wanted: Callable[[], bool] = lambda: True,
) -> Continuation:
    """Load a path to continue a prompt. Without `path`, the router chooses, and for a text again at each window.

    The text ends before any string in `stop`, and as soon as it is no longer wanted.
    """
    tokenizer, ids, ends = routed.tokenizer, ids_of(prompt).tolist(), set(routed.tokenizer.stops)
    reroutes = path is None and _is_routed_anew(routed, prompt)
    result = Continuation(paths := [first_path(routed, prompt) if path is None else path])
    routed.load_path(paths[0])

    def changes_path(text: Sequence[int]) -> bool:
        if not reroutes or (best := routed.route([np.array(text[-REMEMBERED_TOKENS:])])[0]) == paths[-1]:
            return False
        try:
            routed.load_path(best)
        except Missing as error:  # a node clears away old states, even while we write
            logger.warning("The text stays with path %s: %s.", routed.path_names[paths[-1]], error)
            routed.load_path(paths[-1])
            return False
        paths.append(best)
        return True

    def written() -> Iterator[int]:
        drawn = sample(routed.model, ids, tokens, tokenizer.end_of_document, sampling, changes_path)
        for token in takewhile(lambda token: token not in ends and is_wanted(), drawn):
            result.tokens += 1
            yield token
        if result.tokens == tokens:
            result.finish_reason = "length"

    result.pieces = before_any(stop, tokenizer.decode_as_they_come(ids, written()))
    return result


def before_any(stop: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """Yield a text up to the first of the `stop` strings. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [at for each in stop if (at := held.find(each)) >= 0]:
            held = held[: min(found)]
            break
        starts = (at for at in range(len(held)) if any(each.startswith(held[at:]) for each in stop))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held


def path_named(topology: Topology, name: str | None) -> int:
    """Return the number of a path such as "0,1". A run's only path needs no name."""
    names = [path.name for path in topology.paths]
    wanted = names[0] if name is None and len(names) == 1 else (name or "").replace(" ", "")
    if wanted in names:
        return names.index(wanted)
    listed = [path.name for path in sorted(topology.paths, key=lambda path: path.experts)]
    if len(listed) > PATHS_SHOWN:
        listed[PATHS_SHOWN - 2 : -1] = ["..."]
    problem = f"The run has {len(names):,} paths" if name is None else f"The run has no path {plain(name)!r}"
    raise DipacoError(f"{problem}. Give --path one of: {'  '.join(listed)}")
