"""The bytes of token files and probe files, and the held-out sequences on which all trainers of a path measure loss."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dipaco.run.config import MOST_PROBE_FILES, Config, sequences_measured
from dipaco.run.errors import Invalid
from dipaco.run.store import Blob, Store
from dipaco.run.token_layout import HEADER_BYTES, Layout, probe_layout
from dipaco.run.token_marks import PADDING

Stored = NDArray[np.unsignedinteger]
_HEADER = struct.Struct("<4sHHII")


def header_of(layout: Layout) -> bytes:
    return _HEADER.pack(b"DPCT", 2 if layout.has_marks else 1, layout.token_bytes, layout.length, layout.stride)


def token_type(token_bytes: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype(f"<u{token_bytes}")


def decode_tokens(content: bytes, layout: Layout, vocabulary: int) -> Stored:
    """Return a token file's tokens. Raise `Invalid` if its header is wrong, or a token is outside the vocabulary."""
    if content.startswith(header_of(layout)) and not len(content) % layout.token_bytes:
        tokens: Stored = np.frombuffer(content, token_type(layout.token_bytes), offset=HEADER_BYTES)
        if (tokens & ~np.uint32(PADDING) if layout.has_marks else tokens).max(initial=0) < vocabulary:
            return tokens
    raise Invalid("not a token file of this run")


def encode_probe(rows: NDArray[np.integer], config: Config) -> bytes:
    return header_of(probe_layout(config)) + rows.astype(token_type(config.token_bytes)).tobytes()


def decode_probe(content: bytes, config: Config) -> Stored:
    layout = probe_layout(config)
    tokens = decode_tokens(content, layout, config.model.vocabulary)
    if len(tokens) % layout.stride:
        raise Invalid("not a token file of this run")
    return tokens.reshape(-1, layout.stride)


def held_out_rows(store: Store, probes: Sequence[Blob], config: Config) -> Stored | None:
    """Return evenly spaced sequences from the probe files of a path's shards, or None if those are empty."""
    files = [decode_probe(store.get(file), config) for file in probes[:MOST_PROBE_FILES]]
    each = sequences_measured(config) // len(files)
    rows = np.concatenate([rows[:: max(1, len(rows) // each)][:each] for rows in files])
    return rows if len(rows) else None
