"""The whole DiPaCo model at inference: it routes a text, once or again as it grows, and runs one path at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from dipaco.data.conversation import Conversation
from dipaco.data.sources import LeftOut
from dipaco.data.tokenizer import Tokenizer, Tokens, in_batches, refuse_if_lossy, refuse_if_unwritten
from dipaco.model.path import PathModel
from dipaco.routing.router import Featuriser, Router
from dipaco.routing.scoring import (
    Losses,
    Score,
    ScoredDocument,
    Totals,
    Window,
    first_scored,
    known_at_each_window,
    openings,
    token_losses,
    window_losses,
    windows_of,
)
from dipaco.run.errors import DipacoError
from dipaco.run.events import Progress, silent
from dipaco.run.token_marks import is_conversation

CANDIDATES = 8  # the router's best for a document; each costs a pass over it
HALF_LIFE_TOKENS = 128  # of what a token's loss counts for
SINGLE_TOKEN = LeftOut("have a single token, which nothing predicts", "")
ROUTED_AT_ONCE = 4096  # windows
GROUP_CHARACTERS = 32_000_000  # in memory at once; each group loads every path again


class Rerouting:
    """Chooses a path for every few tokens of one document, by the paths' losses on the tokens before.

    Paths are entered one at a time, and it keeps only the best so far for each stretch.
    """

    def __init__(self, document: Tokens, every: int, routed: int) -> None:
        self._first, length = first_scored(document), len(document)
        self._starts = np.arange(self._first, length, min(every, length))
        self._lengths = np.diff(self._starts, append=length)
        self._routed = routed
        self._best = np.full(len(self._starts), np.inf)
        self.paths = np.full(length - self._first, routed)  # of each scored token
        self.losses = np.full(length - self._first, np.nan, np.float32)

    def enter(self, path: int, losses: Losses) -> None:
        """Give a path the stretches before which its decayed loss is the lowest so far."""
        decayed = decayed_losses_before(losses, self._starts)
        decayed[0] = -np.inf if path == self._routed else np.inf  # the first stretch is the router's
        won = (decayed < self._best).repeat(self._lengths)
        self._best = np.fmin(decayed, self._best)
        self.paths[won], self.losses[won] = path, losses[self._first :][won]


def decayed_losses_before(losses: Losses, starts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return, at each start, the exponentially decayed sum of the losses before it."""
    decay, total, totals = 0.5 ** (1 / HALF_LIFE_TOKENS), 0.0, []
    for loss in losses.tolist():
        totals.append(total)
        total = decay * total + loss
    return np.array(totals)[starts]


@dataclass(frozen=True)
class RoutedModel:
    """A router with one `PathModel`, into which each path's weights are loaded in turn."""

    model: PathModel
    tokenizer: Tokenizer
    router: Router  # for the paths that there are after the last split
    featurise: Featuriser  # it may load the seed model
    load_path: Callable[[int | None], None]  # writes a path's weights into `model`; None is the seed model
    path_names: tuple[str, ...]  # of the paths that there are now
    path_of_shard: Sequence[int]  # for each of the router's choices
    reads_all: bool  # whether the router reads on after a document's first tokens

    def route(self, documents: Sequence[Tokens]) -> list[int]:
        """Return each document's path. Load that path afterwards, as routing may overwrite `model`."""
        return [self.path_of_shard[shard] for shard in self.router.route(self.featurise(documents))]

    def seed_model(self) -> PathModel:
        self.load_path(None)
        return self.model

    def score(
        self,
        texts: Iterable[str],
        progress: Progress = silent,
        reroute: int | None = None,
        held_out: bool = True,
        leave_out: Callable[[LeftOut], None] = lambda _: None,
        on_scored: Callable[[str, ScoredDocument, int], None] = lambda *_: None,
    ) -> Score:
        """Score every token after a document's 32nd, or the later half of a shorter one: the router sees the rest.

        With `reroute`, the path is chosen again after every so many tokens, from the earlier ones alone. Text that
        isn't `held_out` from the run's own is refused if the tokenizer loses much of it. `leave_out` is told of each
        document that can't be scored, and `on_scored` of each other one, with its scored bytes.
        """
        if isinstance(texts, str):
            raise DipacoError("`score` takes a list of documents, and got one string. Put it in a list.")
        if reroute is not None and reroute < 1:
            raise DipacoError(f"A path can't be chosen every {reroute} tokens. Give 1 or more.")
        totals = Totals(self.path_names)
        for group in in_batches(texts, GROUP_CHARACTERS):
            if not held_out:  # unknown tokens are easy to predict, so the score would flatter
                refuse_if_lossy(self.tokenizer, group, "A score would mean nothing, so give text like the run's own.")
                refuse_if_unwritten(self.tokenizer, group)
            kept, documents = [], []
            for text, document in zip(group, chain.from_iterable(self.tokenizer.encode_in_batches(group)), strict=True):
                if first_scored(document):
                    kept.append(text)
                    documents.append(document)
                else:
                    leave_out(self.tokenizer.refused(text) if isinstance(text, Conversation) else SINGLE_TOKEN)
            found = self._rerouted(documents, reroute, progress) if reroute else self.routed(documents, progress)
            for text, scored in zip(kept, found, strict=True):
                totals.add(scored, size := self._scored_bytes(text, scored.tokens))
                on_scored(text, scored, size)
        if not totals.documents:
            raise DipacoError("No document has two tokens or more, so none can be scored. Give longer ones.")
        return totals.score()

    def routed(self, documents: Sequence[Tokens], progress: Progress = silent) -> Iterator[ScoredDocument]:
        """Score documents twice: with the path of the first tokens, and with one for each window.

        Where both are the same path, as they mostly are, it runs once.
        """
        windows, once = windows_of(documents, self.model.config.context), self.route(openings(documents))
        chosen = dict(zip(windows, self._route_windows(documents, windows, once), strict=True))
        by_path = defaultdict[int, list[Window]](list)
        for window, path in chosen.items():
            for each in {path, once[window.document]}:
                by_path[each].append(window)
        losses = [np.zeros((2, len(each)), np.float32) for each in documents]
        done, total = 0, sum(len(each.ids) - 1 for each in chain(*by_path.values()))
        for path, own in sorted(by_path.items()):
            self.load_path(path)
            for window, found in window_losses(self.model, own):
                rows = np.array([once[window.document], chosen[window]]) == path
                losses[window.document][rows, window.targets] = found
                progress("Scoring tokens", done := done + len(found), total)
        for document, path, both in zip(documents, once, losses, strict=True):
            first, each_window = both[:, first_scored(document) :]
            yield ScoredDocument(document, first, np.full(len(first), path), each_window)

    def reroute(self, documents: Sequence[Tokens], every: int, progress: Progress = silent) -> list[Rerouting]:
        """Return the path and the loss of each scored token. Every document must have such tokens."""
        ranks = np.take(self.path_of_shard, self.router.rank(self.featurise(openings(documents))))
        candidates = [list(dict.fromkeys(ranked.tolist()))[:CANDIDATES] for ranked in ranks]
        reroutings = [Rerouting(each, every, best[0]) for each, best in zip(documents, candidates, strict=True)]
        paths = sorted(set(chain.from_iterable(candidates)))
        for done, path in enumerate(paths):
            progress("Scoring with each path", done, len(paths))
            self.load_path(path)
            own = [number for number, best in enumerate(candidates) if path in best]
            for number, losses in zip(own, token_losses(self.model, [documents[each] for each in own]), strict=True):
                reroutings[number].enter(path, losses)
        progress("Scoring with each path", len(paths), len(paths))
        return reroutings

    def losses_by_path(self, documents: Sequence[Tokens], progress: Progress = silent) -> NDArray[np.float64]:
        """Return the summed loss of the scored tokens, shaped (documents, paths). Every document must have some."""
        paths = len(self.path_names)
        table = np.empty((len(documents), paths))
        for path in range(paths if documents else 0):
            progress("Scoring with each path", path, paths)
            self.load_path(path)
            table[:, path] = [
                losses[first_scored(document) :].sum(dtype=float)
                for document, losses in zip(documents, token_losses(self.model, documents), strict=True)
            ]
        progress("Scoring with each path", paths, paths)
        return table

    def _route_windows(self, documents: Sequence[Tokens], windows: Sequence[Window], once: Sequence[int]) -> list[int]:
        if not self.reads_all or len(self.path_names) == 1:
            return [once[each.document] for each in windows]
        known = [text for each in documents for text in known_at_each_window(each, self.model.config.context)]
        return [
            path for at in range(0, len(known), ROUTED_AT_ONCE) for path in self.route(known[at : at + ROUTED_AT_ONCE])
        ]

    def _rerouted(self, documents: Sequence[Tokens], every: int, progress: Progress) -> Iterator[ScoredDocument]:
        for document, rerouting in zip(documents, self.reroute(documents, every, progress), strict=True):
            yield ScoredDocument(document, rerouting.losses, rerouting.paths)

    def _scored_bytes(self, text: str, document: Tokens) -> int:
        written = self.tokenizer.decode(document.tolist(), markers=True) if is_conversation(document) else text
        return self.tokenizer.bytes_after(written, document[: first_scored(document)].tolist())
