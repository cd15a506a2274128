"""Logs of made-up work, for tests of what follows from headers."""

import numpy as np

from dipaco.averaging.log import Log
from dipaco.averaging.merge import in_merge_order
from dipaco.run.store import Blob
from tests.support.protocol_world import ROUND_SECONDS, commit, contribution, key, rules_with

RULES = rules_with()
FULL = RULES.config.round_tokens
ROUND_MS = 1000 * ROUND_SECONDS


def work(log, number, time_ms=None, **fields):
    time_ms = (log.round + 1) * ROUND_MS if time_ms is None else time_ms
    payload = Blob(id=Blob.of(f"{number} {time_ms}".encode()).id, size=log.rules.payload_size)
    usual = {"sequence": time_ms, "base_round": log.round, "path": number % 4, "norm": 1.0, "payload": payload}
    return contribution(log.rules, key(number), np.zeros(log.rules.size, np.float32), **usual | fields)[0]


def closed(log, *inputs, proposer=None):
    time_ms = max(each.body.sequence for each in inputs)
    return log.extended([commit(log, *in_merge_order(inputs), proposer=proposer, time_ms=time_ms)])


def after_calm_rounds(keys, rounds=4, rules=RULES):
    log = Log(rules)
    for _ in range(rounds):
        log = closed(log, *(work(log, number) for number in range(keys)))
    return log
