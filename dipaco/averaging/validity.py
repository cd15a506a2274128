"""What a log's next commit may be, and may merge. Each is checked by the rules of the phase that it names."""

from typing import TYPE_CHECKING

from dipaco.averaging.merge import in_merge_order
from dipaco.averaging.rules import STALE_AFTER_COMMITS, Rules
from dipaco.averaging.state import state_size
from dipaco.averaging.weighing import Weighing, is_impossible
from dipaco.run.bundle import Bundle, Entry, Input
from dipaco.run.errors import Invalid, TooNew
from dipaco.run.messages import Contribution, Partial, author_of
from dipaco.run.signed import Signed

if TYPE_CHECKING:
    from dipaco.averaging.log import Log

ZERO = "its change is zero"
IMPOSSIBLE = "its change is larger than its steps could make"
COMPLETE = "the module is complete"
COPY = "its change is a copy of another's"


def commit_problem(log: "Log", entry: Entry) -> str | None:
    body = entry.body
    try:
        rules = log.rules.for_commit(body)
    except TooNew as error:
        raise TooNew(f"commit {entry.id[:12]} of {log.rules.module} follows {error}") from None
    except Invalid as error:
        return f"names {error}"
    if (body.run, body.module) != (rules.run, rules.module):
        return "belongs to another run or module"
    if log.rules.is_taken_back(entry):
        return "was taken back by the organiser"
    if any(body.revision < last.body.revision or body.paths < last.body.paths for last in log.entries.last(1)):
        return "is of an earlier phase than the commit before it"
    if body.rules < _oldest_rules(log):
        return "follows older rules than its run, or than the commit before it"
    if (body.round, body.parent) != (log.round + 1, log.commit_at(log.round)):
        return "doesn't follow the commit before it"
    if body.lock_step and entry.signer not in rules.charter.organisers:
        return "claims lock-step without the organiser's key"
    if body.checkpoint and not body.lock_step:
        return "claims to be a checkpoint outside lock-step"
    if not body.lock_step and body.time_ms < log.next_close_ms(entry.signer, rules):
        return "comes too soon after its closer's last"
    if (body.update.size, body.state.size) != (rules.payload_size, state_size(rules.size)):
        return "has an update or a state of the wrong size"
    time_ms = max(body.time_ms, log.latest_ms)
    if not body.lock_step and (problem := rules.charter.card_problem(entry.signer, body.card, time_ms)):
        return f"has a closer that may not close: {problem}"
    if problem := _inputs_problem(log, rules, entry):
        return f"has a bad input: {problem}"
    if log.weigh(entry.inputs, rules=rules) != Weighing(body.usual, body.weights):
        return "gives its inputs the wrong weights"
    return None


def _oldest_rules(log: "Log") -> int:
    """Format 2 and version 2 of the rules came together."""
    return max([min(log.rules.charter.run.version, 2), *(last.body.rules for last in log.entries.last(1))])


def _inputs_problem(log: "Log", rules: Rules, merged: Entry | Bundle[Partial]) -> str | None:
    inputs, contributions = merged.inputs, merged.contributions
    if inputs != in_merge_order(inputs) or len(set(map(author_of, contributions))) < len(contributions):
        return "inputs are out of order, or two are by one author"
    payloads = [each.body.payload.id for each in contributions if not each.body.lane]
    if rules.screening and len(set(payloads)) < len(payloads):
        return COPY
    return next(filter(None, (refusal(log, rules, each) for each in inputs)), None)


def refusal(log: "Log", rules: Rules, offered: Input) -> str | None:
    body = offered.body
    if body.run != rules.run or body.module != rules.module:
        return "it belongs to another run or module"
    if rules.version > 1 and (log.is_complete if rules is log.rules else log.tally.is_complete(rules)):
        return COMPLETE
    if body.payload.size != rules.payload_size:
        return "its payload has the wrong size"
    if isinstance(offered, Bundle):
        return _inputs_problem(log, rules, offered)
    return _contribution_refusal(log, rules, offered)


def _contribution_refusal(log: "Log", rules: Rules, contribution: Signed[Contribution]) -> str | None:
    body = contribution.body
    if body.revision < rules.phase.since:
        return "it was made before the organiser took the run back"
    if body.path not in rules.shard_tokens:
        return "its path doesn't use this module"
    if body.lane and contribution.signer not in rules.charter.organisers:
        return "only the organiser's key may stand for several trainers"
    if body.tokens > rules.token_cap:
        return f"it declares over {rules.token_cap:,} tokens"
    if log.has_merged(contribution):
        return "it has been merged already"
    if abs(log.round - body.base_round) > STALE_AFTER_COMMITS:
        return f"it is too stale: it was made at round {body.base_round}, and this is round {log.round}"
    if body.lane:
        return None
    if rules.screening and not body.norm:
        return ZERO
    if rules.screening and is_impossible(rules, body):
        return IMPOSSIBLE
    if rules.screening and log.twin_of(contribution):
        return COPY
    return rules.charter.card_problem(contribution.signer, log.card_of(contribution), log.latest_ms)
