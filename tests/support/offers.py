"""Two keys, an empty log, and their contributions to it."""

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.run.phase import Phase
from dipaco.run.policy import Policy
from tests.support.protocol_world import MODULE, contribution, key, small_run

RUN = small_run()
RULES = Rules.of(Phase(Policy(RUN)), MODULE)
EMPTY = Log(RULES)
ALICE, BOB = key(1), key(2)


def offer(author=ALICE, **fields):
    return contribution(RULES, author, **fields)[0]
