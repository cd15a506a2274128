"""Has `train` measure held-out loss as volunteers do, and say so when it diverges."""

import logging

from dipaco.data.token_files import Stored
from dipaco.peer.storage.divergence import Gauge
from dipaco.peer.storage.held_out_rows import HELD_OUT_WITHIN_ROUNDS, POINTS_IN_A_RUN, held_out_rows
from dipaco.peer.training.lanes import Lane
from dipaco.peer.training.rounds import Rounds

logger = logging.getLogger(__name__)


class GaugedRounds(Rounds):
    _gauge: Gauge | None = None
    _alarm: str | None = None

    def run_round(self, lanes: list[Lane]) -> None:
        super().run_round(lanes)
        if self._world.rank == 0:
            self._gauge = self._gauge or Gauge()
            before, self._alarm = self._alarm, self._gauge.read(self._logs).alarm
            if self._alarm and self._alarm != before:
                logger.warning("%s", self._alarm)
            elif before and not self._alarm:
                logger.info("Held-out loss has recovered.")

    def _rows_due(self, lane: Lane) -> Stored | None:
        """For the end of its next round. It follows from the logs, so a run that is resumed measures the same."""
        folder, steps = self._folder, self._steps_of(lane)
        whole, round = self._training.tokens_per_path, self._logs[lane.modules[0]].round
        points = [tokens * POINTS_IN_A_RUN // whole for tokens in (steps.start, steps.start + len(steps) * steps.step)]
        if lane.number > folder.phase.paths or (points[0] == points[1] and round % HELD_OUT_WITHIN_ROUNDS):
            return None  # one lane of each path is enough
        return held_out_rows(folder.store, folder.phase.probes_of(lane.path), folder.config)
