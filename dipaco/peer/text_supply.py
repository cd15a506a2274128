"""What a volunteer may still read in a run with `data.allow_local`: its own text first, and then the public sample.

The length of such a run doesn't follow from any corpus, so each text is read only a few times. Own text is counted on
its machine. The sample is counted in the logs, for all trainers together.
"""

import logging
from functools import cache, partial

from dipaco.averaging.rules import HARMLESS_EPOCHS
from dipaco.data.batches import BatchSource, DataPosition
from dipaco.data.own_text import OwnBatches, OwnText
from dipaco.data.tokenizer import Tokens
from dipaco.peer.replicas import Replicas
from dipaco.run.phase import Phase
from dipaco.run.store import Blob
from dipaco.training.trainer import Trainer

logger = logging.getLogger(__name__)
NO_TEXT_LEFT = (
    "the text that it has for the unfinished paths has been read as often as is safe. The run needs more, by "
    "`join --data` or `amend --data`, or else its organiser can end it"
)


class TextSupply:
    """Tells, for one phase, which paths this volunteer has text for."""

    def __init__(self, phase: Phase, replicas: Replicas, trainer: Trainer, own: OwnText | None) -> None:
        self._phase = phase
        self._replicas = replicas
        self._trainer = trainer
        self._own_batches = cache(partial(OwnBatches, own, phase)) if own else None
        self._spent_samples: set[int] = set()  # remembered, as the logs that show it may be let go

    def has_own(self, path: int) -> bool:
        return bool(self._own_batches and self._own_batches(path).has_more)

    def has_any(self, path: int) -> bool:
        return not self._phase.config.data.allow_local or self.has_own(path) or self._has_sample(path)

    def batches(self, path: int, public: BatchSource) -> BatchSource:
        """Return the source for a path, given that of the run's own files."""
        if not self._own_batches or not self.has_own(path):
            return public
        return _OwnFirst(self._own_batches(path), public, self._phase.topology.paths[path].name)

    def _has_sample(self, path: int) -> bool:
        phase, modules = self._phase, self._phase.topology.paths[path].modules
        # A round may be longer than the sample, so the logs alone would stop us too late.
        ours = sum(length * sum(given) for length, given in self._trainer.position(path).positions.items())
        logged = (self._replicas[each].log.tally.sample_epochs(path) for each in modules if each in self._replicas)
        if max([ours / phase.shard_tokens(path), *logged]) >= (phase.config.data.max_epochs or HARMLESS_EPOCHS):
            self._spent_samples.add(path)
        return path not in self._spent_samples


class _OwnFirst(BatchSource):
    """Own text while it lasts, and then the run's files. None of those is fetched before."""

    def __init__(self, own: OwnBatches, public: BatchSource, name: str) -> None:
        self._own = own
        self._public = public
        self._name = name

    def is_private(self) -> bool:
        return self._own.has_more

    def take(self, position: DataPosition, tokens_done: int) -> tuple[Tokens, DataPosition]:
        if not self._own.has_more:
            return self._sample().take(position, tokens_done)
        batch = self._own.take()
        if not self._own.has_more:
            logger.warning(
                "Your text for path %s has been read as often as is safe: more, and the model would learn it by heart. "
                "Next come your other paths, if any, and then the run's public sample. To add text, join again.",
                self._name,
            )
        return batch, position.model_copy(update={"steps": position.steps + 1})

    def is_ready(self, position: DataPosition, tokens_done: int) -> bool:
        return self._own.has_more or self._sample().is_ready(position, tokens_done)

    def has_every_length(self, position: DataPosition) -> bool:
        return self._own.has_more or self._sample().has_every_length(position)

    def files_ahead(self, position: DataPosition, tokens_done: int) -> list[Blob]:
        return [] if self._own.has_more else self._sample().files_ahead(position, tokens_done)

    def open_ahead(self, position: DataPosition) -> None:
        if not self._own.has_more:
            self._sample().open_ahead(position)

    def _sample(self) -> BatchSource:
        self._public.absent = self.absent
        return self._public
