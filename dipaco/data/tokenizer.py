"""A byte-level BPE tokenizer, stored in the `tokenizers` library's own JSON."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers, trainers

Tokens = NDArray[np.int64]
END_OF_DOCUMENT = 0
_BATCH_CHARACTERS = 1_000_000


class Tokenizer:
    def __init__(self, content: bytes) -> None:
        self.content = content
        self._inner = tokenizers.Tokenizer.from_str(content.decode())
        self._inner.encode_special_tokens = True  # a document that spells out the marker doesn't end there
        # A byte-level token is spelled with one character for each byte.
        spellings = (self._inner.id_to_token(token) or "" for token in range(self._inner.get_vocab_size()))
        self._token_bytes = np.array([len(spelling) for spelling in spellings])

    @classmethod
    def train(cls, documents: Iterable[str], vocabulary: int) -> "Tokenizer":
        inner = tokenizers.Tokenizer(models.BPE())
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocabulary,
            special_tokens=["<|end|>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        inner.train_from_iterator(documents, trainer)
        return cls(inner.to_str().encode())

    def encode(self, documents: Sequence[str]) -> list[Tokens]:
        return [np.array(encoding.ids, np.int64) for encoding in self._inner.encode_batch_fast(documents)]

    def encode_in_batches(self, documents: Iterable[str]) -> Iterator[list[Tokens]]:
        batch: list[str] = []
        size = 0
        for document in documents:
            batch.append(document)
            size += len(document)
            if size >= _BATCH_CHARACTERS:
                yield self.encode(batch)
                batch, size = [], 0
        if batch:
            yield self.encode(batch)

    def decode(self, tokens: list[int]) -> str:
        return str(self._inner.decode(tokens))

    def byte_count(self, tokens: Tokens) -> int:
        return int(self._token_bytes[tokens].sum())
