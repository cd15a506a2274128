"""A run's tokenizer, stored in the `tokenizers` library's own JSON."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers, trainers

from dipaco.run.errors import DipacoError, plain
from dipaco.run.files import encoding_of
from dipaco.run.manifest import MAX_TOKENIZER_BYTES

Tokens = NDArray[np.int64]
TRAINABLE = ("bpe", "unigram")
BATCH_CHARACTERS = 1_000_000
_OUR_END = "<|end|>"
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]", _OUR_END)
_CHOICES = "Give data.tokenizer bpe, unigram, a tokenizer.json, a model's folder, or a model's name on the hub."


class Tokenizer:
    def __init__(self, content: bytes, end_of_document: int) -> None:
        self.content = content
        self.end_of_document = end_of_document
        self._inner = tokenizers.Tokenizer.from_str(content.decode())
        self._inner.encode_special_tokens = True  # a document that spells out the marker doesn't end there

    @classmethod
    def train(cls, documents: Iterable[str], vocabulary: int, kind: str = "bpe") -> "Tokenizer":
        """Both kinds work on bytes, so they can spell any text."""
        inner = tokenizers.Tokenizer(models.BPE() if kind == "bpe" else models.Unigram())
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        trainer = (trainers.BpeTrainer if kind == "bpe" else trainers.UnigramTrainer)(
            vocab_size=vocabulary,
            special_tokens=[_OUR_END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        inner.train_from_iterator(documents, trainer)
        return cls._of(inner, _OUR_END)

    @classmethod
    def named(cls, name: str) -> "Tokenizer":
        path = Path(name).expanduser()
        if not path.exists() and (name.startswith(("/", ".", "~")) or name.endswith(".json")):
            raise DipacoError(f"The tokenizer {name} does not exist. {_CHOICES}")
        try:
            inner, end = _from_file(path) if path.is_file() else _from_model(str(path) if path.is_dir() else name)
        except Exception as error:  # `tokenizers` raises the bare class
            cause = plain(str(error).partition("\n")[0], 200)
            raise DipacoError(f"The tokenizer {name} can't be loaded ({cause}). {_CHOICES}") from None
        inner.no_truncation()
        inner.no_padding()
        if isinstance(inner.model, models.BPE):
            inner.model.dropout = None  # or a document's tokens would differ from job to job
        end = end or next((each for each in _USUAL_ENDS if inner.token_to_id(each) is not None), _OUR_END)
        inner.add_special_tokens([end])
        return cls._of(inner, end)

    @classmethod
    def _of(cls, inner: tokenizers.Tokenizer, end: str) -> "Tokenizer":
        return cls(inner.to_str().encode(), inner.get_vocab()[end])

    @property
    def size(self) -> int:
        return int(max(self._inner.get_vocab().values())) + 1

    def encode(self, documents: Sequence[str]) -> list[Tokens]:
        encodings = self._inner.encode_batch_fast(documents, add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    def encode_in_batches(self, documents: Iterable[str]) -> Iterator[list[Tokens]]:
        return map(self.encode, in_batches(documents))

    def decode(self, tokens: list[int]) -> str:
        return str(self._inner.decode(tokens))

    def decode_as_they_come(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that follows a prompt's. A character waits for its last byte, which may never come."""
        so_far, shown = list(prompt), len(self.decode(prompt))
        for token in tokens:
            so_far.append(token)
            text = self.decode(so_far).rstrip("\ufffd")  # a token's text may depend on those before it
            if len(text) > shown:
                yield text[shown:]
                shown = len(text)

    def bare(self) -> tokenizers.Tokenizer:
        """A copy for other programs. Like `encode`, it puts no markers around a text."""
        return tokenizers.Tokenizer.from_str(json.dumps(json.loads(self.content) | {"post_processor": None}))


def in_batches(documents: Iterable[str], characters: int = BATCH_CHARACTERS) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document)
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _from_file(path: Path) -> tuple[tokenizers.Tokenizer, None]:
    if path.stat().st_size > MAX_TOKENIZER_BYTES:
        raise ValueError(f"it is over the limit of {MAX_TOKENIZER_BYTES:,} bytes")
    raw = path.read_bytes()
    text = raw.decode(encoding_of(raw) or "utf-8")
    json.loads(text)  # for its message, which names the line
    return tokenizers.Tokenizer.from_str(text), None


def _from_model(name: str) -> tuple[tokenizers.Tokenizer, str | None]:
    from transformers import AutoTokenizer

    name, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
    loaded = AutoTokenizer.from_pretrained(name, revision=revision or "main", trust_remote_code=False)
    if loaded.get_vocab().keys() <= set(loaded.all_special_tokens):  # what transformers makes where files are absent
        raise ValueError("the model has no tokenizer files")
    return loaded.backend_tokenizer, loaded.eos_token
