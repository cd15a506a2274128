"""Runs seeds of the simulator. One seed alone is replayed with all that its nodes print."""

import argparse
import gc
import multiprocessing
import os
import sys
import time
import traceback

from dipaco.run.errors import first_cause
from tests.support.simulator.faults import simulate


def failure_of(seed):
    try:
        simulate(seed)
    except Exception as error:
        cause = first_cause(error)
        where = traceback.extract_tb(cause.__traceback__)[-1]
        detail = (
            "" if isinstance(cause, AssertionError) else f" ({type(cause).__name__}, {where.filename}:{where.lineno})"
        )
        return f"seed {seed}: {cause}{detail}"
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.simulator", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", help="how many seeds")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if arguments.count is None:
        world = simulate(arguments.first, echo=True)
        print(f"No promise was broken. Trace {world.trace.hexdigest()[:16]}.")
        return
    gc.freeze()  # or each collection would walk all that torch imported
    started, failures = time.monotonic(), 0
    with multiprocessing.get_context("fork").Pool(arguments.processes) as pool:
        seeds = range(arguments.first, arguments.first + arguments.count)
        for done, failure in enumerate(pool.imap_unordered(failure_of, seeds, chunksize=5), 1):
            failures += bool(failure)
            if failure or done % 500 == 0:
                print(failure or f"{done:,} seeds done", flush=True)
    print(f"{arguments.count - failures} passed, {failures} failed\nin {time.monotonic() - started:.0f} s")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
