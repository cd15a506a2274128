"""A run's tokenizer: trained or read from a model, stored as `tokenizers` JSON, and checked for the text it loses."""

import json
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from dipaco.data.chat_tokens import ChatEncoder
from dipaco.data.conversation import Conversation
from dipaco.data.readers.reading import LeftOut
from dipaco.data.template_process import Refused
from dipaco.run.errors import DipacoError, Invalid, plain
from dipaco.run.files import encoding_of
from dipaco.run.manifest import MAX_TOKENIZER_BYTES
from dipaco.run.markers import Markers, TokenRole
from dipaco.run.pretrained import CONFIG, TOKENIZER, ModelFiles, explaining, local_path, refuse_pointer
from dipaco.run.token_marks import ID_BITS

Tokens = NDArray[np.int64]
BATCH_CHARACTERS = 1_000_000
LEAST_CONVERSATION_CHARACTERS = 2000  # that one counts for in a batch, as a template may add that many
MOST_LOST = 0.05  # of the characters
CHECKED_CHARACTERS = 250_000
CHECKED_DOCUMENTS = 500
OUR_END = "<|end|>"
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]", OUR_END)
_LIKE_A_MARKER = re.compile(r"<(?!0x).+>|\[.+\]")
_CHOICES = "Give data.tokenizer bpe, unigram, a tokenizer.json, a model's folder, or a model's name on the hub."


class Tokenizer:
    """A run's tokenizer, with the markers that start and end a document.

    One that the organiser supplied has `markers`, and reads special tokens as its model does. One that `init` trained
    reads them as ordinary text.
    """

    def __init__(self, content: bytes, end_of_document: int, markers: Markers | None = None) -> None:
        self.content = content
        self.end_of_document = end_of_document
        self.markers = markers
        self.start_of_document = markers.start if markers else None
        self.splits_special_tokens = markers is None or markers.split_special_tokens
        self._inner = tokenizers.Tokenizer.from_str(content.decode())
        self._inner.encode_special_tokens = self.splits_special_tokens
        self._chat: ChatEncoder | None = None
        self._starting_chat = threading.Lock()
        if markers and any(self._inner.id_to_token(each) is None for each in markers.ids):
            raise Invalid("The run names a special token that its tokenizer lacks. Ask its organiser for a new run.")

    @classmethod
    def train(cls, documents: Iterable[str], vocabulary: int, kind: str = "bpe") -> "Tokenizer":
        """Train a BPE or unigram tokenizer. Both work on bytes, so they can spell any text."""
        inner = tokenizers.Tokenizer(models.BPE() if kind == "bpe" else models.Unigram())
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        trainer = (trainers.BpeTrainer if kind == "bpe" else trainers.UnigramTrainer)(
            vocab_size=vocabulary,
            special_tokens=[OUR_END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        inner.train_from_iterator(documents, trainer)
        return cls._of(inner, OUR_END)

    @classmethod
    def named(cls, name: str, pretrained: bool = False) -> "Tokenizer":
        """Load a tokenizer from a file, a folder or the hub. Only a `pretrained` model expects a start marker."""
        given = read_tokenizer(name)
        markers = given.markers if pretrained else given.markers.model_copy(update={"start": None})
        return cls._of(given.inner, given.end, markers)

    @classmethod
    def _of(cls, inner: tokenizers.Tokenizer, end: str, markers: Markers | None = None) -> "Tokenizer":
        return cls(inner.to_str().encode(), inner.get_vocab()[end], markers)

    @property
    def end_marker(self) -> str:
        return str(self._inner.id_to_token(self.end_of_document))

    @property
    def size(self) -> int:
        return int(max(self._inner.get_vocab().values())) + 1

    @property
    def stops(self) -> list[int]:
        """The tokens that end a generated text."""
        return [self.end_of_document, *(self.markers.stops if self.markers else ())]

    @property
    def unknown(self) -> int | None:
        """The id of the unknown token, if there is one."""
        model = json.loads(self.content)["model"]
        token: int | None = self._inner.token_to_id(name) if (name := model.get("unk_token")) else model.get("unk_id")
        return token

    @property
    def chat(self) -> ChatEncoder:
        """The encoder of conversations. A template is run only once this is asked for."""
        with self._starting_chat:
            self._chat = self._chat or ChatEncoder(self._inner, self.end_of_document, self.markers or Markers())
            return self._chat

    def for_corpus(self, sample: Sequence[str], has_conversations: bool) -> "Tokenizer":
        """Return the tokenizer of a run on this corpus. For chats, it has a template and stops at the end of a turn."""
        markers = self.markers or Markers()
        changes: dict[str, object] = {"routes_chats": True}
        if has_conversations:
            ends = [*markers.stops, *map(self._inner.token_to_id, self.chat.template.turn_ends)]
            stops = tuple(each for each in dict.fromkeys(ends) if each != self.end_of_document)
            changes |= {"chat_templates": self.chat.templates, "stops": stops, "split_special_tokens": False}
        elif not self._has_written_chats(sample):
            return self
        return Tokenizer(self.content, self.end_of_document, markers.model_copy(update=changes))

    def _has_written_chats(self, sample: Sequence[str]) -> bool:
        with suppress(DipacoError):  # a corpus of text needs no template that works
            if self.markers and self.markers.chat_templates:
                return any(map(self.chat.template.question_in, sample[:CHECKED_DOCUMENTS]))
        return False

    def encode(self, documents: Sequence[str]) -> list[Tokens]:
        """Tokenize documents. A text that isn't empty starts with `start_of_document`, if any, and gets no end marker.

        A `Conversation` is written by the chat template, and its tokens have marks. It has none if that refuses it.
        """
        chats = [self._as_chat(each) for each in documents]
        texts = [document for document, chat in zip(documents, chats, strict=True) if chat is None]
        encodings = iter(self._inner.encode_batch_fast(texts, add_special_tokens=False))
        return [np.array(self._started(next(encodings).ids), np.int64) if chat is None else chat for chat in chats]

    def refused(self, conversation: Conversation) -> LeftOut:
        """Return why a conversation that `encode` gave no tokens is left out."""
        cause = "it has no tokens"
        try:
            self.chat.encode(conversation)
        except Refused as error:
            cause = plain(str(error))
        return LeftOut("are refused by the chat template", f"{plain(conversation, 40)!r}: {cause}")

    def _as_chat(self, document: str) -> Tokens | None:
        if isinstance(document, Conversation):
            with suppress(Refused):
                return self.chat.encode(document)
            return np.zeros(0, np.int64)
        written = self.chat.encode_written(document) if self.markers and self.markers.routes_chats else None
        if written is None or self.start_of_document in (None, written[0] & ID_BITS):
            return written
        return np.insert(written, 0, self.start_of_document or 0)

    def encode_in_batches(self, documents: Iterable[str]) -> Iterator[list[Tokens]]:
        return map(self.encode, in_batches(documents))

    def decode(self, tokens: list[int], markers: bool = False) -> str:
        """Return the text of some tokens. With `markers`, special tokens are spelled out."""
        return str(self._inner.decode([each & ID_BITS for each in tokens], skip_special_tokens=not markers))

    def bytes_after(self, text: str, opening: list[int]) -> int:
        """Return how many bytes of a text follow its `opening` tokens."""
        opening = [each & ID_BITS for each in opening]
        if opening[:1] == [self.start_of_document]:
            text, opening = text.removeprefix(self.decode(opening[:1], markers=True)), opening[1:]
        return len(text.encode()) - len(self.decode(opening, markers=True).encode())

    def decode_as_they_come(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """Yield the text after a prompt as its tokens arrive. A character is held back until its last byte comes."""
        recent, earlier, shown = list(prompt), len(prompt), len(self.decode(prompt))
        for token in tokens:
            recent.append(token)
            text = (whole := self.decode(recent)).rstrip("\ufffd")  # a token's text may depend on those before it
            if len(text) > shown:
                yield text[shown:]
                shown = len(text)
                if text == whole:  # the last piece is context enough, and all the text would take ever longer
                    recent = recent[earlier:]
                    earlier, shown = len(recent), len(self.decode(recent))

    def for_export(self) -> tokenizers.Tokenizer:
        """Return a copy for other programs. Like `encode`, it puts nothing around a text but `start_of_document`."""
        inner = tokenizers.Tokenizer.from_str(json.dumps(json.loads(self.content) | {"post_processor": None}))
        if (start := self.start_of_document) is not None:
            marker = {"id": "start", "ids": [start], "tokens": [inner.id_to_token(start)]}
            inner.post_processor = processors.TemplateProcessing("start $A", "start $A start:1 $B:1", [marker])
        return inner

    def _started(self, ids: list[int]) -> list[int]:
        start = self.start_of_document
        return ids if start is None or not ids or ids[0] == start else [start, *ids]  # a chat template spells it out


def in_batches(documents: Iterable[str], characters: int = BATCH_CHARACTERS) -> Iterator[list[str]]:
    """Group documents into lists of about that many characters."""
    batch: list[str] = []
    size = 0
    for document in documents:
        batch.append(document)
        size += max(len(document), LEAST_CONVERSATION_CHARACTERS * isinstance(document, Conversation))
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def refuse_if_lossy(tokenizer: Tokenizer, texts: Sequence[str], remedy: str) -> None:
    """Raise if a round trip through the tokenizer loses much of the text, judged by the middles of some documents."""
    some = texts[:: len(texts) // CHECKED_DOCUMENTS + 1]
    each = CHECKED_CHARACTERS // max(1, len(some))
    some = [str(text[max(0, len(text) - each) // 2 :][:each]) for text in some]
    documents = [document.tolist() for document in tokenizer.encode(some)]
    lost = total = 0
    for text, document in zip(some, documents, strict=True):
        characters = _characters(text)
        total += characters.total()
        lost += (characters - _characters(tokenizer.decode(document, markers=True))).total()
    if lost > MOST_LOST * total:
        unknown = tokenizer.unknown
        count = sum(document.count(unknown) for document in documents)
        also = f", and {count / sum(map(len, documents)):.0%} of its tokens are the unknown one" if count else ""
        raise DipacoError(f"The tokenizer loses {lost / total:.0%} of this text's characters{also}. {remedy}")


def refuse_if_unwritten(tokenizer: Tokenizer, documents: Sequence[str]) -> None:
    """Raise if the chat template refuses most of the first conversations."""
    some = [each for each in documents[:CHECKED_DOCUMENTS] if isinstance(each, Conversation)]
    refused = [each for each, tokens in zip(some, tokenizer.encode(some), strict=True) if not len(tokens)]
    if len(refused) > len(some) / 2:
        first = tokenizer.refused(refused[0]).where
        raise DipacoError(f"The chat template refuses most conversations (first: {first}). Give turns that it takes.")


def _characters(text: str) -> Counter[str]:
    """Count a text's characters, ignoring spaces, case and compatibility forms, which sound tokenizers may change."""
    return Counter("".join(unicodedata.normalize("NFKD", text).casefold().split()))


@dataclass(frozen=True)
class GivenTokenizer:
    """A tokenizer that the organiser named, with its end marker and its special tokens."""

    inner: tokenizers.Tokenizer
    end: str
    markers: Markers


def read_tokenizer(name: str) -> GivenTokenizer:
    """Load a tokenizer.json or a model's tokenizer, without truncation, padding or dropout."""
    path = local_path(name)
    if not path.exists() and (name.startswith(("/", ".", "~")) or name.endswith(".json")):
        raise DipacoError(f"The tokenizer {name} does not exist. {_CHOICES}")
    with explaining("tokenizer", name, _CHOICES):
        given = _from_file(path) if path.is_file() else _from_model(ModelFiles.fetch(name, TOKENIZER))
    given.inner.no_truncation()
    given.inner.no_padding()
    if isinstance(given.inner.model, tokenizers.models.BPE):
        given.inner.model.dropout = None  # or a document's tokens would differ from job to job
    given.inner.add_special_tokens([given.end])
    return given


def _from_file(path: Path) -> GivenTokenizer:
    if path.stat().st_size > MAX_TOKENIZER_BYTES:
        raise ValueError(f"it is over the limit of {MAX_TOKENIZER_BYTES:,} bytes")
    refuse_pointer(path)
    raw = path.read_bytes()
    text = raw.decode(encoding_of(raw) or "utf-8")
    json.loads(text)  # for its message, which names the line
    inner = tokenizers.Tokenizer.from_str(text)
    return GivenTokenizer(inner, _usual_end(inner), Markers())


def _from_model(files: ModelFiles) -> GivenTokenizer:
    from transformers import AutoTokenizer

    # By its name on the hub, as that is how transformers knows the models whose files name a wrong class.
    location = files.source.partition("@")[0] if files.commit else files.folder
    loaded = AutoTokenizer.from_pretrained(location, revision=files.commit, trust_remote_code=False)
    if loaded.get_vocab().keys() <= set(loaded.all_special_tokens):  # what transformers makes where files are absent
        raise ValueError("the model has no tokenizer files")
    inner, stated = loaded.backend_tokenizer, files.settings("special_tokens_map.json")
    stated |= files.settings("tokenizer_config.json")
    starts, ends = (_marker_ids(files, inner, key) for key in ("bos_token_id", "eos_token_id"))
    end: str = loaded.eos_token or _usual_end(inner)
    if ends and not stated.get("eos_token"):  # then `eos_token` is at most the default of the tokenizer's class
        end = str(inner.id_to_token(ends[0]))
    roles = {role: token for role in get_args(TokenRole) if (token := getattr(loaded, f"{role}_id")) is not None}
    templates = loaded.chat_template or {}
    markers = {
        "start": _start(files, loaded, stated, roles.get("bos_token")),
        "bos_token_id": next(iter(starts), None),
        "stops": [each for each in ends if each != inner.token_to_id(end)],
        "roles": roles,
        "others": sorted(set(loaded.all_special_ids) - {*roles.values(), inner.token_to_id(end)}),
        "split_special_tokens": bool(loaded.split_special_tokens),
        "chat_templates": {"default": templates} if isinstance(templates, str) else templates,
    }
    try:
        return GivenTokenizer(inner, end, Markers.parse(json.dumps(markers)))
    except Invalid as error:
        raise ValueError(f"a run can't carry its special tokens or chat template: {error}") from None


def _marker_ids(files: ModelFiles, inner: tokenizers.Tokenizer, key: str) -> list[int]:
    """Return the ids that the model's settings give for `key`, less default ids that are ordinary tokens for it."""
    given = [files.settings(name).get(key) for name in (CONFIG, "generation_config.json")]
    listed = [each for value in given for each in (value if isinstance(value, list) else [value])]
    added = inner.get_added_tokens_decoder()
    ids = [each for each in dict.fromkeys(listed) if isinstance(each, int) and 0 <= each < inner.get_vocab_size()]
    return [each for each in ids if each in added or _LIKE_A_MARKER.fullmatch(inner.id_to_token(each) or "")]


def _start(files: ModelFiles, loaded: Any, stated: dict[str, Any], bos: int | None) -> int | None:
    """Return the marker that the model has seen before each text, if any."""
    marked = loaded("a", return_special_tokens_mask=True)
    if marked.special_tokens_mask[:2] == [1, 0]:
        return int(marked.input_ids[0])
    # Most models were trained under transformers 4, which obeyed this setting. For Llama's class it was the default.
    only_sentencepiece = (
        not (files.folder / "tokenizer.json").is_file() and (files.folder / "tokenizer.model").is_file()
    )
    return bos if stated.get("add_bos_token", only_sentencepiece) else None


def _usual_end(inner: tokenizers.Tokenizer) -> str:
    return next((each for each in _USUAL_ENDS if inner.token_to_id(each) is not None), OUR_END)
