"""Breaks each rule of the protocol in turn, and fails unless its test or some seed of the simulator notices."""

import argparse
import gc
import io
import multiprocessing
import os
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import pytest

from dipaco.run.errors import first_cause
from tests.support import REPOSITORY
from tests.support import protocol_world as protocol_world  # most of the tests need it, and it is slow to import
from tests.support.mutations.table import rules
from tests.support.simulator.faults import CHEATS_EVERY_SEEDS, simulate
from tests.support.simulator.promises import Violation


def is_slip(error):
    """Return whether an error shows a faulty change, and so nothing about the rule."""
    in_the_product = Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(REPOSITORY / "dipaco")
    return in_the_product and isinstance(error, NameError | AttributeError | TypeError)


class Failures(list):
    def pytest_runtest_makereport(self, item, call):
        if call.excinfo:
            self.append((item.nodeid.removeprefix("tests/"), first_cause(call.excinfo.value)))


def failure_of_test(test):
    """Return the first case that fails and its error, or None."""
    failures, options = Failures(), ["-x", "--tb=no", "--assert=plain", "-p", "no:cacheprovider", "-m", ""]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        code = pytest.main([f"{REPOSITORY}/tests/{test}", *options], [failures])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise LookupError(f"pytest can't run {test}")
    return failures[0] if failures else None


def seed_that_breaks(promise, seeds):
    others = []
    for seed in seeds:
        try:
            simulate(seed)
        except Exception as error:
            if isinstance(cause := first_cause(error), Violation) and cause.promise.name == promise:
                return seed
            if is_slip(cause):
                raise
            others.append(f"Instead, seed {seed}: {cause}")
    raise LookupError(". ".join([f"none of {len(seeds)} seeds from {seeds.start} breaks {promise}", *others[:1]]))


def witnesses_of(rule, seeds):
    """Break a rule for the rest of this process. Return the test or the seeds that notice, or raise."""
    function, code = rule.change()
    function.__code__ = code
    if not rule.test:
        searches = [(rule.seed, 1), *[(rule.cheat_seed, CHEATS_EVERY_SEEDS)] * (rule.cheat_seed is not None)]
        return [seed_that_breaks(rule.breaks, range(first, first + seeds * step, step)) for first, step in searches]
    test, error = failure_of_test(rule.test) or (None, None)
    if not test:
        raise LookupError(f"{rule.test} still passes")
    if is_slip(error) or isinstance(error, pytest.skip.Exception) or (rule.breaks or "") not in str(error):
        raise LookupError(f"{test} fails for another reason: {error!r}")
    return [test]


def attempt(seeds, rule):
    try:
        return witnesses_of(rule, seeds), None
    except Exception as error:
        return [], str(error) if type(error) is LookupError else repr(first_cause(error))


def problem_while_whole(witness):
    """A test that always fails would notice anything."""
    try:
        failure = failure_of_test(witness) if isinstance(witness, str) else simulate(witness) and None
    except Exception as error:
        failure = first_cause(error)
    return failure and f"{_named(witness)} fails with no rule broken: {failure}"


def _named(witness):
    return witness if isinstance(witness, str) else f"seed {witness}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.mutations", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rules whose names have one of these")
    parser.add_argument("--seeds", type=int, default=60, help="how many to try before a rule counts as missed")
    arguments = parser.parse_args()
    words = arguments.words or [""]
    if not (chosen := [rule for rule in rules() if any(word in rule.name for word in words)]):
        parser.error("no rule has such a name")
    gc.freeze()  # or each process would copy all that torch imported
    witnesses, missed = {}, 0
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0)), maxtasksperchild=1) as pool:
        for rule, (found, problem) in zip(chosen, pool.imap(partial(attempt, arguments.seeds), chosen), strict=True):
            witnesses |= dict.fromkeys(found)
            missed += bool(problem)
            outcome = problem or ", ".join(map(_named, found))
            print(f"{'MISSED ' if problem else 'noticed'}  {rule.name}\n{'':13}{outcome}", flush=True)
        unsound = list(filter(None, pool.imap(problem_while_whole, witnesses)))
    print(*unsound, f"{len(chosen) - missed} of {len(chosen)} broken rules were noticed.", sep="\n")
    sys.exit(bool(missed or unsound))


if __name__ == "__main__":
    main()
