"""Signed formats, what a log accepts, and logs on disk."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipaco.averaging.log import PACKED_AT_ONCE, PARSED_COMMITS, Log, outranks
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from dipaco.run.messages import Commit, Contribution, open_commit
from dipaco.run.signed import open_signed
from dipaco.run.store import Blob
from dipaco.storage import logs as logbook
from tests.support.offers import ALICE, BOB, EMPTY, RULES, RUN, offer
from tests.support.protocol_world import MODULE, ORGANISER, commit, contribution, key, rules_with


def grown(log, rounds, author=ALICE):
    for _ in range(rounds):
        log = log.extended([commit(log, offer(author, sequence=log.round + 1, base_round=log.round))])
    return log


@given(st.integers(0), st.integers(0, 7))
def test_any_flipped_bit_breaks_a_signed_message(position, bit):
    raw = bytearray(offer().text.encode())
    raw[position % len(raw)] ^= 1 << bit
    with pytest.raises(Invalid):
        open_signed(Contribution, bytes(raw))


def test_a_signature_is_for_one_signer_kind_and_version():
    text = offer().text
    with pytest.raises(Invalid, match="wrong signature"):
        open_signed(Contribution, text.replace(ALICE.id, BOB.id))
    with pytest.raises(Invalid, match="wrong signature"):
        open_signed(Commit, text.replace("contribution", "commit"))
    with pytest.raises(Invalid, match="Upgrade"):
        open_signed(Contribution, text.replace("dipaco/2", "dipaco/3"))
    with pytest.raises(Invalid, match="wrong signature"):
        open_signed(Contribution, text.replace("dipaco/2", "dipaco/1"))


def test_a_closer_cannot_forge_an_input():
    honest = commit(EMPTY, offer()).text
    with pytest.raises(Invalid, match="contribution with a wrong signature"):
        open_commit(honest.replace('"steps":1', '"steps":9'))
    with pytest.raises(Invalid, match="other inputs than it names"):
        open_commit(honest.replace(offer().text, offer(BOB).text))
    with pytest.raises(Invalid, match="more text after it"):
        open_commit(f"{honest}\n{offer(BOB).text}")


def test_a_key_file_is_private_lasting_and_checked(tmp_path):
    file = tmp_path / "keys" / "identity"
    assert Key.load_or_create(file).id == Key.load_or_create(file).id
    assert file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o644)
    assert Key.load(file) and file.stat().st_mode & 0o777 == 0o600
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(DipacoError, match="not an Ed25519 identity"):
        Key.load_or_create(file)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda log: commit(log, offer(sequence=10, base_round=10)), "merged already"),
        (lambda log: commit(log, offer(BOB, base_round=1)), "too stale"),
        (lambda log: commit(log, offer(BOB, base_round=10, run="f" * 64)), "another run"),
        (lambda log: commit(log, offer(BOB, base_round=10, module="level1-expert0")), "another run or module"),
        (lambda log: commit(log, offer(BOB, base_round=10, path=4)), "doesn't use this module"),
        (lambda log: commit(log, offer(BOB, base_round=10, lane=1)), "organiser's key"),
        (lambda log: commit(log, offer(BOB, base_round=10, tokens=RULES.config.token_cap + 1)), "declares over"),
        (lambda log: commit(log, offer(BOB, base_round=10, payload=Blob.of(b"short"))), "wrong size"),
        (lambda log: commit(log, *[offer(BOB, base_round=10)] * 2), "two are by one author"),
        (lambda log: commit(log, offer(BOB, base_round=10, path=1), offer(key(3), base_round=10)), "out of order"),
        (lambda log: commit(log, offer(BOB, base_round=10, norm=0.0)), "change is zero"),
        (lambda log: commit(log, offer(BOB, base_round=10, payload=offer(sequence=3).body.payload)), "a copy"),
        (lambda log: commit(log, offer(BOB, base_round=10, norm=1e3)), "larger than its steps"),
        (lambda log: commit(log, offer(BOB, base_round=10), weights=(0.5,)), "wrong weights"),
        (lambda log: commit(log, offer(BOB, base_round=10, certificate="dipaco")), "not a signed card"),
        (lambda log: commit(log, offer(BOB, base_round=10), parent="3" * 64), "doesn't follow"),
        (lambda log: commit(log, offer(BOB, base_round=10), time_ms=90_001), "too soon"),
        (lambda log: commit(log, offer(BOB, base_round=10), lock_step=True), "claims lock-step"),
        (lambda log: commit(log, offer(BOB, base_round=10), checkpoint=True), "claims to be a checkpoint"),
        (lambda log: commit(log, offer(BOB, base_round=10), state=Blob.of(b"short")), "wrong size"),
    ],
)
def test_a_log_refuses_a_bad_commit(make, reason):
    log = grown(EMPTY, 10)
    assert log.extended([commit(log, offer(BOB, base_round=10))]).round == 11
    with pytest.raises(Invalid, match=reason):
        log.extended([make(log)])
    assert log.round == 10


def test_the_organisers_lock_step_commits_need_no_clock():
    log = EMPTY
    for sequence in (1, 2):
        lanes = [offer(ORGANISER, lane=lane, sequence=sequence) for lane in (1, 2)]
        log = log.extended([commit(log, *lanes, proposer=ORGANISER, lock_step=True, time_ms=0)])
    assert log.tokens_by_path[0] == 4 * RULES.config.round_tokens


def test_more_work_beats_more_rounds_and_then_the_lower_hash_wins():
    full = RULES.config.round_tokens
    longer = EMPTY.extended([commit(EMPTY, offer(tokens=full // 4))])
    longer = longer.extended([commit(longer, offer(BOB, tokens=full // 4))]).head
    heavier = EMPTY.extended([commit(EMPTY, offer(tokens=full))]).head
    assert outranks(heavier, longer) and not outranks(longer, heavier)
    low, high = sorted((grown(EMPTY, 1, author).head for author in (ALICE, BOB)), key=lambda head: head.commit)
    assert outranks(low, high) and not outranks(high, low) and not outranks(low, low)


def test_heads_are_ordered_by_completeness_work_the_earlier_end_and_tokens():
    worst_first = [(None, 8, 9), (None, 9, 9), (20, 7, 7), (20, 8, 8), (20, 8, 9), (10, 8, 8)]
    fields = ("completed_ms", "chain_weight", "tokens")
    heads = [EMPTY.head.model_copy(update=dict(zip(fields, each, strict=True))) for each in worst_first]
    assert all(outranks(better, worse) for worse, better in pairwise(heads))


def test_no_commit_is_of_an_earlier_phase_than_its_parent():
    log = Log(rules := rules_with("growth.at=[0.5]"))
    first, second = (contribution(rules, ALICE, sequence=number)[0] for number in (1, 2))
    log = log.extended([commit(log, first)])
    with pytest.raises(Invalid, match="earlier phase"):
        log.extended([commit(log, second, paths=1)])


@pytest.mark.parametrize("shared", [0, 1, 13, 20])
def test_landmarks_carry_a_holder_onto_another_branch(shared):
    trunk = grown(EMPTY, shared)
    ours, theirs = grown(trunk, 3, ALICE), grown(trunk, 5, BOB)
    missing = theirs.after(ours.landmarks())
    assert len(missing) <= 5
    assert ours.grafted(missing).tokens_by_key == theirs.tokens_by_key


@pytest.mark.parametrize("writes_before_crash", range(4))
def test_a_crash_while_switching_branch_leaves_the_old_log_whole(tmp_path, monkeypatch, writes_before_crash):
    folder, old, new = RunFolder(tmp_path, RUN), grown(EMPTY, 2, ALICE), grown(EMPTY, 3, BOB)
    logbook.save_log(folder, old, EMPTY)
    write, allowed = logbook.write_atomically, iter(range(writes_before_crash))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(logbook, "write_atomically", lambda *arguments: (next(allowed), write(*arguments)))
        logbook.save_log(folder, new, old)
    assert logbook.load_log(folder, MODULE).head == old.head
    logbook.save_log(folder, new, old)
    assert logbook.load_log(folder, MODULE).head == new.head


def test_a_long_log_packs_its_old_commits_and_reads_as_before():
    logs = [EMPTY]
    while len(logs) < 2 * PARSED_COMMITS:
        logs.append(grown(logs[-1], 1, (ALICE, BOB)[len(logs) % 3 == 0]))
    long, commits = logs[-1], [log.entries[-1] for log in logs[1:]]
    assert len(long.entries.recent) < PARSED_COMMITS + PACKED_AT_ONCE < long.round
    assert [vars(entry) for entry in long.entries] == [vars(entry) for entry in commits]
    for round in (0, 5, len(long.entries.packed) - 1, len(long.entries.packed), 100, long.round - 1):
        cut, was = long.prefix(round), logs[round]
        assert (cut.head, cut.sequences, cut.tokens_by_key) == (was.head, was.sequences, was.tokens_by_key)
        assert list(long.after(was.landmarks())) == commits[round:]
        again = cut.extended(commits[round:])
        assert again.head == long.head and again.prefix(90).tokens_by_key == logs[90].tokens_by_key
