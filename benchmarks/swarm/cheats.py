"""Two of eight volunteers misbehave. How does the model end up, against the six honest ones alone?

Whole nodes train real models on real text. The clock, network and disks are the simulator's, so that a swarm costs
only its training. Arms of one seed have the same volunteers, speeds and batches. Exits non-zero if, with the defences
on, any way costs over 3% in perplexity, gets an honest key shunned or 1% of honest contributions refused, or has a
trainer probe over 32 sequences in a round. In float32 those would take 0.7% of a `consumer` round.

With `--corpora own`, each volunteer has an unlike corpus of its own, in a run with `data.allow_local`. Screening is
weaker there, so only honest work must fare as well. `--corpora shared` pools the same text in a run of the usual kind.
"""

import gc
import multiprocessing
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import torch

from benchmarks.alone import CPU, perplexity_of
from benchmarks.common import new_run, parser_for, print_header, print_row
from benchmarks.swarm.corpora import Corpora
from dipaco.averaging.reputation import Reputation
from dipaco.run.folder import RunFolder
from dipaco.run.signed import sign
from dipaco.storage import states
from dipaco.storage.divergence import HealthReader
from dipaco.storage.logs import load_logs
from dipaco.training.trainer import Trainer
from tests.support.simulator import cheats
from tests.support.simulator.disk import Disk, Mount
from tests.support.simulator.promises import Promise
from tests.support.simulator.toy import ORGANISER
from tests.support.simulator.world import World

SETTINGS = (
    "model.context=40",
    "training.inner_steps=8",
    "training.round_seconds=120",
    "training.tokens_per_path=51200",  # 20 rounds
    "data.held_out_documents=100",
)
HONEST, CHEATS = 6, 2
MOST_ROUNDS = 100
MOST_COST, MOST_REFUSED, MOST_PROBED = 1.03, 0.01, 32
WAYS = {
    "None": None,
    "Flipped sign": cheats.FlippedSign,
    "Flipped and out of turn": cheats.OutOfTurn,
    "Honest at first": cheats.HonestAtFirst,
    "Noise": cheats.Noise,
    "Shuffled labels": cheats.ShuffledLabels,
    "NaN": cheats.NotANumber,
    "Bad commits": cheats.BadCommits,
    "Huge scale": cheats.HugeScale,
    "Five times the scale": cheats.LargeScale,
    "Three times the scale": partial(cheats.LargeScale, scale=3),
    "Twice the scale": partial(cheats.LargeScale, scale=2),
    "Inflated tokens": partial(cheats.InflatedTokens, scale=1),
    "Twice the tokens": partial(cheats.InflatedTokens, times=2, scale=1),
    "Inflated and scaled": cheats.InflatedTokens,
    "Inflated and scaled more": partial(cheats.InflatedTokens, times=8, scale=4),
    "Replay": cheats.Replay,
    "Copy": cheats.Copy,
    "Altered copy": cheats.AlteredCopy,
    "Silence": cheats.Silence,
    "Hoarding": cheats.Hoarder,
    "Sends nothing": cheats.Freeloader,
    "Only slander": cheats.Cheat,
}


@dataclass
class Outcome:
    perplexity: float
    round_lengths: float  # until the last honest volunteer left
    honest: int  # contributions
    refused: int
    unmerged: int
    banned: int  # of the cheats, by the bootstrap node
    wronged: int  # honest keys that any honest node banned
    probed: float  # sequences, by an honest trainer in a round
    diverged: bool  # by the run's alarm


class TimedTrainer(Trainer):
    """Also its own thread. A step takes its machine's time on the virtual clock.

    A probe takes none. In rounds this short it would stretch them, and the honest would train more beside cheats.
    """

    def __init__(self, folder, machine, counts):
        super().__init__(folder, CPU)
        self._machine, self._counts, self._seconds = machine, counts, 0

    def take_seconds(self):
        seconds, self._seconds = self._seconds, 0
        return seconds or 0.001

    def step(self, tokens_done):
        self._seconds = self._machine.step_seconds()
        self._counts["steps"] += 1
        super().step(tokens_done)

    def losses_around(self, module, base, change, rows):
        self._counts["probed"] += len(rows)
        return super().losses_around(module, base, change, rows)

    def snapshot(self):
        """Nobody restarts."""
        return lambda file: None


class TrainingWorld(World):
    def __init__(self, seed, source, defended, echo):
        super().__init__(seed, echo=echo)
        self.counts = Counter()
        self._source, self._defended = source, defended

    def make_run(self):
        config = self._source.config
        config = config.model_copy(
            update={"swarm": config.swarm.model_copy(update={"screening": self._defended, "access": "open"})}
        )
        manifest = self._source.manifest.model_copy(update={"created_ms": 0, "config": config})
        folder = RunFolder(Mount(Disk()).root / "run", sign(ORGANISER, manifest))
        for blob in self._source.files:
            folder.store.put(self._source.store.get(blob))
        return folder

    def trainer_for(self, folder, process):
        return TimedTrainer(folder, process.machine, Counter() if process.machine.cheat else self.counts)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[4, 5])
    parser.add_argument("--ways", nargs="+", choices=list(WAYS)[1:], default=list(WAYS)[1:])
    parser.add_argument("--defences", nargs="+", choices=["on", "off"], default=["on"])
    parser.add_argument("--echo", action="store_true", help="show all that the nodes print")
    parser.add_argument("--corpora", choices=["own", "shared"], help="divide --data by its `source` field")
    parser.add_argument("--jobs", type=int, help="runs at a time (default: one on each core)")
    arguments = parser.parse_args()
    if arguments.corpora and not arguments.data:
        parser.error("--corpora needs --data")
    corpora, settings = arguments.corpora and Corpora(arguments.data, HONEST, CHEATS), SETTINGS
    with ExitStack() as stack:
        if corpora:
            file, own = (
                Path(stack.enter_context(tempfile.TemporaryDirectory()), "text.jsonl"),
                arguments.corpora == "own",
            )
            arguments.data = [corpora.write_organisers(file, shared=not own)]
            settings += ("data.allow_local=true",) * own
        seed = stack.enter_context(new_run(arguments, *settings)) / "seed"
        pool = stack.enter_context(multiprocessing.get_context("fork").Pool(arguments.jobs))
        missed = [way for defences in arguments.defences for way in table(pool, seed, defences, arguments, corpora)]
    if missed:
        sys.exit(f"Missed with the defences on: {', '.join(missed)}.")


def table(pool, path, defences, arguments, corpora):
    """Yields the ways that missed their target."""
    ways = ["None", *arguments.ways]
    jobs = [(path, way, seed, defences == "on", arguments.echo, corpora) for way in ways for seed in arguments.seeds]
    outcomes, alone = pool.imap(train, jobs), None
    columns = ["Perplexity", "Ratio", "By seed", "Time", "Honest refused", "Honest not merged"]
    print_header(f"Defences {defences}", *columns, "Cheats shunned", "Honest shunned", "Probed", "Diverged")
    for way in ways:
        runs = [next(outcomes) for _ in arguments.seeds]
        alone = alone or runs
        ratios = [each.perplexity / base.perplexity for each, base in zip(runs, alone, strict=True)]
        honest, probing = sum(each.honest for each in runs), mean(each.probed for each in runs)
        refused, unmerged = sum(each.refused for each in runs) / honest, sum(each.unmerged for each in runs) / honest
        print_row(
            way,
            f"{mean(each.perplexity for each in runs):.4g}",
            f"{mean(ratios):.4g}",
            " ".join(f"{each:.4g}" for each in ratios),
            f"{sum(each.round_lengths for each in runs) / sum(each.round_lengths for each in alone):.2f}",
            f"{refused:.1%}",
            f"{unmerged:.1%}",
            f"{sum(each.banned for each in runs)} of {CHEATS * len(runs) * (way != 'None')}",
            sum(each.wronged for each in runs),
            f"{probing:.0f}",
            sum(each.diverged for each in runs),
        )
        fair = refused < MOST_REFUSED and not any(each.wronged for each in runs)
        cheap = arguments.corpora == "own" or (mean(ratios) <= MOST_COST and probing <= MOST_PROBED)
        if defences == "on" and not (fair and cheap):
            yield way


def train(job):
    path, way, seed, defended, echo, corpora = job
    torch.set_num_threads(1)
    gc.freeze()  # or every collection walks through all of torch
    harmful = set()
    with ExitStack() as stack:
        world = stack.enter_context(TrainingWorld(seed, RunFolder.open(path), defended, echo))
        stack.enter_context(patch.object(Reputation, "_remember", _noting(harmful)))
        if not defended:
            stack.enter_context(patch.object(states, "recompute_merge", lambda *merge: False))
        founder, honest, cheaters = _start(world, WAYS[way], corpora)
        world.wait_until(lambda: world.now > MOST_ROUNDS or not any(each.up for each in honest), 2 * MOST_ROUNDS, "")
        folder, keys = founder.folder(), {each.key.id for each in honest}
        sent = {each for each in world.checkers.sent if each.signer in keys}
        merged = {each for log in load_logs(folder).values() for each in log.contributions_after(0)}
        return Outcome(
            perplexity=corpora.perplexity_of(folder) if corpora else perplexity_of(folder),
            round_lengths=world.now,
            honest=len(sent),
            refused=sum(each.id in harmful for each in sent),
            unmerged=len(sent - merged),
            banned=sum(bool(founder.bans(each)) for each in cheaters),
            wronged=sum(any(node.bans(each) for node in (founder, *honest)) for each in honest),
            probed=world.counts["probed"] * world.config.training.inner_steps / world.counts["steps"],
            diverged=HealthReader().read(load_logs(folder)).diverged,
        )


def _start(world, way, corpora):
    """They arrive in a random order, with speeds that differ up to 1.5 times."""
    (founder,) = world.found()
    machines = [world.add(speed=world.random.uniform(0.9, 1.35)) for _ in range(HONEST + CHEATS)]
    honest, cheaters = machines[:HONEST], machines[HONEST:] if way else []
    if world.config.data.allow_local:
        corpora.hand_out(world.run, machines)
    for promise in Promise:  # this measures what goes wrong, with or without defences, so nothing may stop the run
        world.checkers.exempt(promise, *world.machines)
    for machine in world.random.sample(machines, len(machines)):
        if machine in cheaters:
            way(machine)
        if machine in honest or machine in cheaters:
            machine.start(founder)
            world.wait(0.1)
    return founder, honest, cheaters


def _noting(harmful, remember=Reputation._remember):
    def noting(reputation, subject, verdict):
        harmful.update([subject] if verdict == "harms" else [])
        remember(reputation, subject, verdict)

    return noting


if __name__ == "__main__":
    main()
