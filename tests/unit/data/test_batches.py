"""From documents to token files, and from those to batches."""

import asyncio
import shutil
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipaco.data import packing
from dipaco.data.batches import Batches, Curriculum, DataPosition
from dipaco.data.bucket import LANES, BucketReader, Order
from dipaco.data.packing import Packer, decompose, files_by_path
from dipaco.dht.wire import PeerFailed
from dipaco.peer.prefetcher import TRIES, Prefetcher
from dipaco.run.errors import DipacoError, Invalid, Missing
from dipaco.run.presets import load_config
from dipaco.run.store import Blob, Store
from dipaco.run.token_layout import bucket_tokens, check_buckets, layout_of

END = 0
SMALL_FILES = "data.file_tokens=1000"
ONE_BUCKET = "data.least_bucket=64"


class Corpus:
    """Its tokens count up from 1, so each says where it came from."""

    def __init__(self, folder, lengths, *settings, jobs=1):
        self.config = load_config("tiny", [SMALL_FILES, "model.vocabulary=1000000", *settings])
        self.documents = np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])
        self.store, streams = Store(folder / "blobs"), []
        for first, end in pairwise(np.linspace(0, len(lengths), jobs + 1, dtype=int)):
            packer = Packer(self.store, folder / "spool", self.config, END)
            for document in self.documents[first:end]:
                packer.add([document], [0])
            streams += packer.finish()
        (self.files,) = files_by_path(streams, 1)

    def batches(self, stream="ours", head_start=0):
        return Batches(self.store, self.files, self.config, 0, stream, head_start)

    def take(self, count, place=None, **order):
        batches, place, taken = self.batches(**order), place or DataPosition(), []
        for _ in range(count):
            batch, place = batches.take(place, place.steps * self.config.step_tokens)
            taken.append(batch.tolist())
        return taken, place


def lengths(count, longest=200):
    return np.random.default_rng(0).integers(16, longest, count)


@given(st.integers(0, 5000), st.integers(0, 6), st.integers(0, 5))
def test_pieces_are_the_binary_expansion_of_a_length(length, least, more):
    buckets = [2**power for power in range(least, least + more + 1)]
    pieces = list(decompose(length, buckets))
    greatest, rest = divmod(length, buckets[-1])
    assert [size for _, size in pieces] == [buckets[-1]] * greatest + [each for each in buckets[::-1] if rest & each]
    assert all(start + size <= following for (start, size), (following, _) in pairwise([*pieces, (length, 0)]))
    assert len(pieces) < 2 or (pieces[0][0], sum(pieces[-1])) == (0, length)


def test_every_batch_has_one_length_the_same_tokens_and_no_two_documents_in_a_sequence(tmp_path):
    corpus = Corpus(tmp_path, lengths(300))
    ends = {int(document[-1]) for document in corpus.documents}
    batches, _ = corpus.take(200)
    assert {np.shape(batch) for batch in batches} == {(32, 17), (16, 33), (8, 65)}
    for *inputs, last in (sequence for batch in batches for sequence in batch):
        assert inputs == list(range(inputs[0], inputs[-1] + 1)) and ends.isdisjoint(inputs[:-1])
        assert last == (END if inputs[-1] in ends else inputs[-1] + 1)


@pytest.mark.parametrize("settings", [[ONE_BUCKET], ["data.packing=chunks"]])
def test_an_epoch_gives_each_sequence_once_and_the_next_has_another_order(tmp_path, settings):
    corpus = Corpus(tmp_path, [64] * 500, *settings)
    size = sum(bucket_tokens(corpus.config, corpus.files)) // 64
    given = [sequence for batch in corpus.take(size // 4 + 1)[0] for sequence in batch]
    first, second = given[:size], given[size : 2 * size]
    assert first != second and sorted(first) == sorted(second)
    inputs = Counter(token for sequence in first for token in sequence[:-1] if token != END)
    assert set(inputs.values()) == {1} and len(inputs) > 499 * 64
    assert all(file.size <= 16 + 4 * 1000 for file in corpus.files[64])


@pytest.mark.parametrize("packing", ["buckets", "chunks"])
def test_batches_follow_from_the_stream_and_the_place_and_not_from_the_jobs(tmp_path, packing):
    one, many = (Corpus(tmp_path / str(n), lengths(300), f"data.packing={packing}", jobs=n) for n in (1, 37))
    assert one.files != many.files
    start, place = one.take(70)
    assert start + one.take(80, DataPosition.parse(place.encode()))[0] == many.take(150)[0]
    assert one.take(1, stream="theirs")[0] != start[:1]


def test_trainers_get_different_batches_even_from_little_data(tmp_path):
    corpus = Corpus(tmp_path, [64] * 40, ONE_BUCKET)
    assert len({str(sorted(corpus.take(1, stream=f"key {key}")[0][0])) for key in range(100)}) == 100


def test_a_packer_that_spills_or_resumes_writes_the_same_files(tmp_path, monkeypatch):
    whole = Corpus(tmp_path / "whole", lengths(100))
    monkeypatch.setattr(packing, "BUFFER_BYTES", 500)
    killed, resumed = (Packer(Store(tmp_path / "blobs"), tmp_path / name, whole.config, END) for name in "ab")
    killed.add(whole.documents[:40], [0] * 40)
    saved = killed.save()
    killed.add(whole.documents[90:], [0] * 10)  # what it wrote after its last save doesn't count
    resumed.resume(saved, tmp_path / "a")
    killed.add(whole.documents[80:90], [0] * 10)  # nor does what it writes if it lives on after all
    for document in whole.documents[40:]:
        resumed.add([document], [0])
    assert files_by_path(resumed.finish(), 1) == (whole.files,)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(DipacoError, match="another job"):
        killed.finish()


def test_every_batch_of_a_sorted_corpus_spans_it(tmp_path):
    corpus = Corpus(tmp_path, [64] * 1536, ONE_BUCKET)
    for batch in corpus.take(192)[0]:
        assert len({(sequence[0] - 1) * 8 // (1536 * 64) for sequence in batch}) >= 5


def test_training_starts_with_one_file_and_needs_only_those_that_it_names(tmp_path):
    corpus = Corpus(tmp_path / "all", [64] * 15_000, ONE_BUCKET, "data.file_tokens=4000")
    source, corpus.store = corpus.store, Store(tmp_path / "ours")
    batches, place, seen = corpus.batches(), DataPosition(), []
    batches.absent = frozenset(batches.files_ahead(place, 0))
    assert not batches.is_ready(place, 0)
    with pytest.raises(Missing):
        batches.take(place, 0)
    for _ in range(400):
        ahead = batches.files_ahead(place, 0)
        assert len(ahead) <= 2 * LANES < len(corpus.files[64]) / 2
        corpus.store.remove(corpus.store.unused(ahead))
        lacking = [file for file in ahead if not corpus.store.has(file)]
        for file in lacking[:1]:  # one arrives with each step
            corpus.store.put(source.get(file))
        batches.absent = frozenset(lacking[1:])
        batch, place = batches.take(place, 0)
        seen += batch[:, 0].tolist()
    assert len(set(seen)) == len(seen)


def test_a_lane_waits_for_its_file_and_nothing_repeats_or_is_lost_meanwhile(tmp_path):
    corpus = Corpus(tmp_path, [64] * 800, ONE_BUCKET)
    batches, place, seen = corpus.batches(), DataPosition(), []
    for absent in (set(corpus.files[64][10:]), set()):
        batches.absent = frozenset(absent)
        while len(seen) < 800 and batches.is_ready(place, 0):
            batch, place = batches.take(place, 0)
            seen += batch[:, 0].tolist()
        assert (100 < len(seen) < 200) == bool(absent)
    assert sorted(seen) == list(range(1, 800 * 64, 64))


def test_files_that_nobody_has_dont_keep_a_volunteer_from_the_others(tmp_path):
    corpus, store = Corpus(tmp_path / "all", [64] * 2000, ONE_BUCKET), Store(tmp_path / "ours")
    folder = SimpleNamespace(store=store, manifest=SimpleNamespace(frozen=None))
    spawned = []

    async def fetch(file):
        if file in lost:
            raise PeerFailed("nobody has it")
        store.put(corpus.store.get(file))

    tasks, trainer = SimpleNamespace(spawn=spawned.append), SimpleNamespace(position=lambda path: DataPosition())
    context = SimpleNamespace(folder=folder, config=corpus.config, now=lambda: 0, tasks=tasks)
    batches = Batches(store, corpus.files, corpus.config, 0, "us")
    feed = Prefetcher(context, SimpleNamespace(fetch=fetch), trainer, 0, batches)
    lost = feed.batches.files_ahead(DataPosition(), 0)[: 2 * TRIES]
    with patch("asyncio.sleep", AsyncMock()):
        for _ in range(4):
            ready = feed.is_ready(0)
            while spawned:
                asyncio.run(spawned.pop())
    assert ready and feed.batches.absent == set(lost)


def test_an_index_with_more_tokens_than_the_manifest_declares_is_refused(tmp_path):
    corpus = Corpus(tmp_path, [64] * 20)
    check_buckets(corpus.config, corpus.files, 20 * 64)
    with pytest.raises(Invalid, match="more tokens than"):
        check_buckets(corpus.config, corpus.files, 20 * 64 - 1)


def test_a_run_of_a_fifth_of_an_epoch_has_been_all_over_the_corpus_and_fetched_little_else():
    config, files = load_config("tiny", [ONE_BUCKET]), 20_000
    layout = layout_of(config, 64)
    blobs = [Blob(id=f"{number:064}", size=layout.file_bytes) for number in range(files)]
    bucket, position, fetched = BucketReader(blobs, layout, 3000, 1, Order("ours"), None), (), set()
    while sum(position) < files * layout.file_sequences / 5:
        _, position = bucket.pick(position, set())
        fetched.update(int(blob.id) for blob in bucket.files_ahead(position))
    assert len({number * 100 // files for number in fetched}) == 100
    assert len(fetched) < 1.2 * files / 5


def test_trainers_with_head_starts_share_out_an_epoch(tmp_path):
    corpus = Corpus(tmp_path, [64] * 768, ONE_BUCKET)
    seen = [
        sequence[0]
        for trainer in range(4)
        for batch in corpus.take(24, head_start=trainer / 4)[0]
        for sequence in batch
    ]
    assert sorted(seen) == list(range(1, 768 * 64, 64))


def schedule(tokens, *settings, steps=4000):
    config = load_config("tiny", [f"training.tokens_per_path={steps * 512}", *settings])
    curriculum = Curriculum(config, tokens)
    return [curriculum.length_at(step * 512, step) for step in range(steps)]


@pytest.mark.parametrize("growth", [1, 2, 100])
def test_each_bucket_gets_its_tokens_times_its_weight_in_every_cycle(growth):
    lengths = schedule(
        [1000, 3000, 2000], f"curriculum.growth={growth}", "curriculum.cycles=2", "curriculum.weights=[2,1,2.5]"
    )
    for cycle in (lengths[:2000], lengths[2000:]):
        assert [cycle.count(length) / 2000 for length in (16, 32, 64)] == pytest.approx([0.2, 0.3, 0.5], abs=0.005)


def test_each_cycle_goes_from_short_to_long_and_growth_sets_how_sharply():
    def quarters(growth):
        lengths = schedule([1, 1, 1], f"curriculum.growth={growth}", "curriculum.cycles=4")
        return np.reshape(lengths, (4, 4, 250)).mean(axis=2)

    steady, usual, sharp = map(quarters, (1, 2, 1000))
    assert np.ptp(steady) < 1
    assert (np.diff(usual) > -1).all() and (usual[:, -1] > 2 * usual[:, 0]).all()
    assert (sharp[:, 0] < 17).all() and (sharp[:, -1] == 64).all()


def test_a_bucket_that_is_empty_or_has_no_weight_is_never_drawn():
    assert set(schedule([5, 0, 5], "curriculum.weights=[0,1,1]")) == {64}
