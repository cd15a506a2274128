"""The sparse payload that `benchmarks.quality.payloads` measures."""

import numpy as np
import pytest

from benchmarks.quality.sparse import CHUNK, SparseCodec, sparse_anchor
from dipaco.averaging.codec import FLOAT32
from tests.support.vectors import noise

COUNT = 3 * CHUNK + 50


def largest_of_each_chunk(values, kept):
    chunks = (values[start : start + CHUNK] for start in range(0, len(values), CHUNK))
    return np.concatenate([np.where(np.abs(each) >= np.sort(np.abs(each))[-kept:][0], each, 0) for each in chunks])


@pytest.mark.parametrize("kept", [1, 104, 512, CHUNK])
def test_the_bytes_give_back_the_largest_values_in_their_places(kept):
    values, exact, small = noise(COUNT), SparseCodec(kept, two_bits=False), SparseCodec(kept)
    wanted = largest_of_each_chunk(values, kept)
    assert np.array_equal(exact.decode(exact.encode(values), COUNT), wanted)
    rounded = small.decode(small.encode(values), COUNT)
    assert np.array_equal(np.sign(rounded[: 3 * CHUNK]), np.sign(wanted[: 3 * CHUNK]))
    assert np.linalg.norm(rounded - wanted) < 0.36 * np.linalg.norm(wanted)  # the best 2 bits of a Gaussian lose 0.34


def test_what_is_held_back_decays_and_is_sent_later():
    codec, sizes, weights = SparseCodec(104, two_bits=False), [], noise(COUNT)
    anchor = sparse_anchor(codec, 0.5, sizes)(np.zeros(COUNT, np.float32), FLOAT32)
    first, second = (FLOAT32.decode(anchor.pseudo_gradient(weights)[0], COUNT) for _ in range(2))
    assert np.array_equal(second, largest_of_each_chunk(weights - first, 104) / 2)
    assert sizes == [(len(codec.encode(weights)), COUNT)] * 2
