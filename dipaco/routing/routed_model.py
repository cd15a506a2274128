"""The whole DiPaCo model at inference: it routes a document, once or every few tokens, and runs one path at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from dipaco.data.conversation import Conversation
from dipaco.data.sources import LeftOut
from dipaco.data.tokenizer import Tokenizer, Tokens, in_batches, refuse_if_lossy, refuse_if_unwritten
from dipaco.model.path import PathModel
from dipaco.routing.router import Featuriser, Router
from dipaco.routing.scoring import Losses, Score, Totals, first_scored, openings, summed_losses, token_losses
from dipaco.run.errors import DipacoError
from dipaco.run.events import Progress, silent
from dipaco.run.token_marks import has_marks, is_conversation

CANDIDATES = 8  # the router's best for a document; each costs a pass over it
HALF_LIFE_TOKENS = 128  # of what a token's loss counts for
SINGLE_TOKEN = LeftOut("have a single token, which nothing predicts", "")
CHATS_AT_ONCE = 32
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

    def route(self, documents: Sequence[Tokens]) -> list[int]:
        """Return each document's path. Load that path afterwards, as routing may overwrite `model`."""
        return [final % len(self.path_names) for final in self.router.route(self.featurise(documents))]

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
    ) -> Score:
        """Score every token after a document's 32nd, or the later half of a shorter one: the router sees the rest.

        With `reroute`, the path is chosen again after every so many tokens, from the earlier ones alone. Text that
        isn't `held_out` from the run's own is refused if the tokenizer loses much of it. `leave_out` is told of each
        document that can't be scored.
        """
        if isinstance(texts, str):
            raise DipacoError("`score` takes a list of documents, and got one string. Put it in a list.")
        if reroute is not None and reroute < 1:
            raise DipacoError(f"A path can't be chosen every {reroute} tokens. Give 1 or more.")
        totals, size, count = Totals(self.path_names), 0, 0
        for group in in_batches(texts, GROUP_CHARACTERS):
            if not held_out:  # unknown tokens are easy to predict, so the score would flatter
                refuse_if_lossy(self.tokenizer, group, "A score would mean nothing, so give text like the run's own.")
                refuse_if_unwritten(self.tokenizer, group)
            documents = []
            for text, document in zip(group, chain.from_iterable(self.tokenizer.encode_in_batches(group)), strict=True):
                if first := first_scored(document):
                    documents.append(document)
                    text = self.tokenizer.decode(document.tolist(), markers=True) if is_conversation(document) else text
                    size += self.tokenizer.bytes_after(text, document[:first].tolist())
                elif isinstance(text, Conversation):
                    leave_out(self.tokenizer.refused(text))
                else:
                    leave_out(SINGLE_TOKEN)
            count += len(documents)
            if reroute:
                _add_reroutings(totals, documents, self.reroute(documents, reroute, progress))
            else:
                self._add_routed(totals, documents, progress)
        if not count:
            raise DipacoError("No document has two tokens or more, so none can be scored. Give longer ones.")
        return totals.score(count, size)

    def reroute(self, documents: Sequence[Tokens], every: int, progress: Progress = silent) -> list[Rerouting]:
        """Return the path and the loss of each scored token. Every document must have such tokens."""
        ranks = self.router.rank(self.featurise(openings(documents))) % len(self.path_names)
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

    def _add_routed(self, totals: Totals, documents: Sequence[Tokens], progress: Progress) -> None:
        total = totals.tokens + sum(len(document) - first_scored(document) for document in documents)
        routes = self.route(openings(documents))
        for path in sorted(set(routes)):
            self.load_path(path)
            own = [document for document, route in zip(documents, routes, strict=True) if route == path]
            totals.add(path, 0, 0, len(own))
            for nats, tokens in summed_losses(self.model, [each for each in own if not has_marks(each)]):
                totals.add(path, nats, tokens, 0)
                progress("Scoring tokens", totals.tokens, total)
            chats = sorted(filter(has_marks, own), key=len)  # so that a batch has little padding
            for some in (chats[start : start + CHATS_AT_ONCE] for start in range(0, len(chats), CHATS_AT_ONCE)):
                for chat, losses in zip(some, token_losses(self.model, some), strict=True):
                    scored = losses[first_scored(chat) :]
                    totals.add(path, float(scored.sum(dtype=float)), len(scored), 0)
                    totals.add_answers(chat, scored)
                progress("Scoring tokens", totals.tokens, total)


def _add_reroutings(totals: Totals, documents: Sequence[Tokens], reroutings: Iterable[Rerouting]) -> None:
    for document, rerouting in zip(documents, reroutings, strict=True):
        totals.add_answers(document, rerouting.losses)
        for path in np.unique(rerouting.paths):
            won = rerouting.losses[rerouting.paths == path]
            totals.add(path, float(won.sum(dtype=float)), len(won), 1)
