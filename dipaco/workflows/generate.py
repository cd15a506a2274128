"""Continues a prompt with one path, or answers it if the run was trained on conversations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from dipaco.data.conversation import Conversation
from dipaco.data.template_process import Refused
from dipaco.model.sampling import Sampling, sample
from dipaco.routing.routed_model import RoutedModel
from dipaco.routing.scoring import REMEMBERED_TOKENS
from dipaco.run.errors import DipacoError, plain
from dipaco.run.token_marks import has_marks, ids_of
from dipaco.run.topology import Topology

PATHS_SHOWN = 8


@dataclass(frozen=True)
class Continuation:
    paths: list[int]  # that have written, in turn. It grows as the pieces are read
    pieces: Iterator[str]  # each is sampled when it is asked for, so read them before the model loads another path


def continue_text(
    routed: RoutedModel,
    prompt: str,
    tokens: int,
    sampling: Sampling | None = None,
    path: int | None = None,
    chat: bool = False,
) -> Continuation:
    """Sample a prompt's continuation from a path. Without `path`, the router chooses, and again at each window.

    With `chat`, the prompt is a user's turn, and the continuation is the answer.
    """
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise DipacoError("The prompt is not UTF-8 text. Type it again, in a terminal that is set to UTF-8.")
    tokenizer = routed.tokenizer
    (encoded,) = tokenizer.encode([prompt])
    if not len(encoded) or (chat and prompt.isspace()):
        raise DipacoError("The prompt is empty, and there is nothing to continue. Give a few words.")
    if chat:
        try:
            encoded = tokenizer.chat.encode(Conversation([{"role": "user", "content": prompt}]), prompt=True)
        except Refused as error:
            raise DipacoError(f"The chat template refuses the prompt ({plain(str(error))}). Try --raw.") from None
    keeps_path = path is not None or has_marks(encoded) or not routed.reads_all
    paths = routed.route([encoded if keeps_path else encoded[-REMEMBERED_TOKENS:]]) if path is None else [path]
    routed.load_path(paths[0])

    def changes_path(text: Sequence[int]) -> bool:
        if keeps_path or (best := routed.route([np.array(text[-REMEMBERED_TOKENS:])])[0]) == paths[-1]:
            return False
        paths.append(best)
        routed.load_path(best)
        return True

    ids, end = ids_of(encoded).tolist(), tokenizer.end_of_document
    written = sample(routed.model, ids, tokens, end, sampling or Sampling(), changes_path)
    written = takewhile(lambda token: token not in tokenizer.stops, written)
    return Continuation(paths, tokenizer.decode_as_they_come(ids, written))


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
