"""Runs many seeds on all cores, and keeps their outcomes."""

import gc
import hashlib
import json
import multiprocessing
import signal
import time
import traceback
from contextlib import suppress
from typing import NamedTuple

from dipaco.run.errors import first_cause
from tests.support import REPOSITORY
from tests.support.simulator.faults import simulate

FEATURES = ("screening", "tickets", "splits", "amendments", "adapters")
SOURCES = ("dipaco/**/*.py", "configs/*.toml", "tests/support/simulator/*.py")
REPORT_EVERY_SEEDS = 500


class Outcome(NamedTuple):
    seed: int
    failure: str | None
    features: list
    commits: int
    cpu_seconds: float


def features_of(world):
    """Return the features that a run really reached. A setting alone doesn't count."""
    history = world.checkers.history
    reached = {
        "screening": world.probes,
        "tickets": world.run.policy.by_ticket and history.commits,
        "splits": any(paths > world.config.path_counts[0] for _, paths in history.phases),
        "amendments": any(revision for revision, _ in history.phases),
        "adapters": world.run.manifest.base and history.commits,
    }
    return [name for name in FEATURES if reached[name]]


def outcome_of(seed):
    started = time.process_time()
    try:
        world = simulate(seed)
    except Exception as error:
        cause = first_cause(error)
        where = traceback.extract_tb(cause.__traceback__)[-1]
        detail = f" ({type(cause).__name__}, {where.filename}:{where.lineno})" * (not isinstance(cause, AssertionError))
        return Outcome(seed, f"seed {seed}: {cause}{detail}", [], 0, time.process_time() - started)
    return Outcome(seed, None, features_of(world), len(world.checkers.history.commits), time.process_time() - started)


def run_seeds(seeds, folder, processes):
    """Return the seeds' outcomes, or after Ctrl-C those so far. A seed that has run on this code doesn't run again."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{_digest_of_the_code()}.jsonl"
    done = {each.seed: each for each in _saved_in(file) if each.seed in seeds}
    left = [seed for seed in seeds if seed not in done]
    print(f"Running {len(left):,} seeds; {len(done):,} have run on this code before.", flush=True)
    gc.freeze()  # or each collection would walk all that torch imported
    pool = multiprocessing.get_context("fork").Pool(processes, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    with pool, file.open("a") as saved, suppress(KeyboardInterrupt):
        for outcome in pool.imap_unordered(outcome_of, left):
            done[outcome.seed] = outcome
            saved.write(f"\n{json.dumps(outcome)}")  # a line that a crash cut short doesn't spoil the next
            saved.flush()
            if outcome.failure or len(done) % REPORT_EVERY_SEEDS == 0:
                print(outcome.failure or f"{len(done):,} seeds done", flush=True)
    return [done[seed] for seed in sorted(done)]


def summary(seeds, outcomes):
    failed, seconds = [each for each in outcomes if each.failure], sum(each.cpu_seconds for each in outcomes)
    reached = [f"{name} {sum(name in each.features for each in outcomes):,}" for name in FEATURES]
    reached += [f"all together {sum(len(each.features) == len(FEATURES) for each in outcomes):,}"]
    lines = [
        f"Seeds {seeds.start} to {seeds.stop - 1}: {len(outcomes) - len(failed):,} passed, {len(failed):,} failed, "
        f"{len(seeds) - len(outcomes):,} not run.",
        f"They took {seconds:,.0f} CPU-seconds, and made {sum(each.commits for each in outcomes):,} commits.",
        f"Passed with: {', '.join(reached)}.",
        *(each.failure for each in failed),
    ]
    return "\n".join(lines + [f"To replay one: make simulate ARGS={each.seed}" for each in failed[:1]])


def _saved_in(file):
    for line in file.read_text().splitlines() if file.exists() else ():
        with suppress(ValueError):
            yield Outcome(*json.loads(line))


def _digest_of_the_code():
    files = sorted(file for pattern in SOURCES for file in REPOSITORY.glob(pattern))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]
