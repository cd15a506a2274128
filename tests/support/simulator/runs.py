"""A whole run without faults, and what became of its volunteers' work."""

from dataclasses import dataclass

from dipaco.run.events import Topic
from dipaco.storage.logs import load_logs
from dipaco.storage.progress import credit_table
from tests.support.simulator.scenes import world_with
from tests.support.simulator.world import START

STEP_TOKENS = 33


@dataclass
class Finished:
    round_lengths: float
    logs: dict
    trained: list  # tokens, by volunteer
    credited: list

    def counted_share(self, who=slice(None)):
        return sum(self.credited[who]) / sum(self.trained[who])


def finish(speeds, experts, rounds, steps, *settings):
    """Train a run to its end. Each path has the tokens of so many rounds."""
    length = f"training.tokens_per_path={rounds * steps * STEP_TOKENS}"
    with world_with(f"model.experts={experts}", f"training.inner_steps={steps}", length, *settings) as world:
        (founder,) = world.found()
        peers = [world.add(speed=speed).start(founder) for speed in speeds]
        world.wait_until(lambda: founder.count(Topic.COMPLETE), 20 * rounds, "the run's end")
        logs = load_logs(folder := founder.node.context.folder)
        credit = {row.owner: row.tokens for row in credit_table(folder.topology, logs)}
        took = max(log.latest_ms for log in logs.values()) / 1000 - START
        trained, credited = [each.tokens_trained for each in peers], [credit.get(each.key.id, 0) for each in peers]
        return Finished(took / world.round_seconds, logs, trained, credited)
