"""What does one slow or frozen volunteer cost the others?

Four real volunteers share every module. The other three are watched while the fourth is like them, ten times slower,
and stopped with its daemon. Exits non-zero if either fault takes over 2% of the time that they spend in steps.
"""

import shutil
import sys
import time
from contextlib import nullcontext
from itertools import pairwise

from benchmarks.common import new_run, parser_for, print_header, print_row
from tests.support.hooks import STEP, beside, wrap
from tests.support.slow_swarm import SlowSwarm, id_of, logs_of, wait_for_merges

MOST_COST = 0.02
SETTINGS = ("model.experts=[1,1]", "training.tokens_per_path=1000000000")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="to watch each case")
    parser.add_argument("--step-seconds", type=float, default=0.3, help="added to each step")
    arguments = parser.parse_args()
    with new_run(arguments, *SETTINGS) as scratch:
        print_header("The fourth is", "Time in steps", "Cost", "Longest pause", "Merged / trained", "Rounds")
        costs, calm = [], None
        for case in ("like the others", "ten times slower", "frozen"):
            busy, pause, merged, rounds = watch(scratch, case, arguments)
            calm = calm or busy
            costs.append(1 - busy / calm)
            print_row(case, f"{busy:.2%}", f"{costs[-1]:.2%}", f"{pause:.2f} s", f"{merged:.2f}", rounds)
    if max(costs) >= MOST_COST:
        sys.exit("A straggler held up the others.")


def watch(scratch, case, arguments):
    (scratch / case).mkdir()
    with SlowSwarm(scratch / case) as swarm:
        founder, address = swarm.bootstrap(shutil.copytree(scratch / "seed", scratch / case / "run"))
        seconds = arguments.step_seconds
        others = [swarm.join(f"peer{number}", address, fault=time_steps, step_seconds=seconds) for number in range(3)]
        fourth = swarm.join("fourth", address, step_seconds=seconds * (10 if case == "ten times slower" else 1))
        wait_for_merges([*others, fourth], founder)
        start, before = time.time(), next(iter(logs_of(founder).values()))
        with fourth.asleep() if case == "frozen" else nullcontext():
            time.sleep(arguments.seconds)
            end, after = time.time(), logs_of(founder)[before.rules.module]
            steps = {each: _steps_of(each, start, end) for each in others}
    merged = sum(after.tokens_by_key[author] - before.tokens_by_key[author] for author in map(id_of, others))
    trained = sum(map(len, steps.values())) * after.rules.config.step_tokens
    pauses = [later[0] - earlier[1] for own in steps.values() for earlier, later in pairwise(own)]
    busy = 1 - sum(pauses) / sum(own[-1][1] - own[0][0] for own in steps.values())
    assert all(end - own[-1][1] < 10 * seconds for own in steps.values()), "a volunteer stopped training"
    return busy, max(pauses), merged / trained, after.round - before.round


def time_steps(home):
    def step(call, *_):
        started, loss = time.time(), call()
        with beside(home, "times").open("a") as journal:
            print(started, time.time(), file=journal)
        return loss

    wrap(STEP, step)


def _steps_of(process, start, end):
    steps = (tuple(map(float, line.split())) for line in beside(process.home, "times").read_text().splitlines())
    return [step for step in steps if step[1] > start and step[0] < end]


if __name__ == "__main__":
    main()
