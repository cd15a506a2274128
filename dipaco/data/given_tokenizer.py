"""Reads a tokenizer that the organiser names, and works out which markers its model expects."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import tokenizers

from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.files import encoding_of
from dipaco.run.manifest import MAX_TOKENIZER_BYTES
from dipaco.run.markers import Markers, Role
from dipaco.run.pretrained import CONFIG, TOKENIZER, ModelFiles, explaining, refuse_pointer

OUR_END = "<|end|>"
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]", OUR_END)
_LIKE_A_MARKER = re.compile(r"<(?!0x).+>|\[.+\]")
_CHOICES = "Give data.tokenizer bpe, unigram, a tokenizer.json, a model's folder, or a model's name on the hub."


@dataclass(frozen=True)
class Given:
    inner: tokenizers.Tokenizer
    end: str
    markers: Markers


def read_tokenizer(name: str) -> Given:
    path = Path(name).expanduser()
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


def _from_file(path: Path) -> Given:
    if path.stat().st_size > MAX_TOKENIZER_BYTES:
        raise ValueError(f"it is over the limit of {MAX_TOKENIZER_BYTES:,} bytes")
    refuse_pointer(path)
    raw = path.read_bytes()
    text = raw.decode(encoding_of(raw) or "utf-8")
    json.loads(text)  # for its message, which names the line
    inner = tokenizers.Tokenizer.from_str(text)
    return Given(inner, _usual_end(inner), Markers())


def _from_model(files: ModelFiles) -> Given:
    from transformers import AutoTokenizer

    # By its name on the hub, as that is how transformers knows the models whose files name a wrong class.
    place = files.source.partition("@")[0] if files.commit else files.folder
    loaded = AutoTokenizer.from_pretrained(place, revision=files.commit, trust_remote_code=False)
    if loaded.get_vocab().keys() <= set(loaded.all_special_tokens):  # what transformers makes where files are absent
        raise ValueError("the model has no tokenizer files")
    inner, stated = loaded.backend_tokenizer, files.settings("special_tokens_map.json")
    stated |= files.settings("tokenizer_config.json")
    starts, ends = (_marker_ids(files, inner, key) for key in ("bos_token_id", "eos_token_id"))
    end: str = loaded.eos_token or _usual_end(inner)
    if ends and not stated.get("eos_token"):  # then `eos_token` is at most the default of the tokenizer's class
        end = str(inner.id_to_token(ends[0]))
    roles = {role: token for role in get_args(Role) if (token := getattr(loaded, f"{role}_id")) is not None}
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
        return Given(inner, end, Markers.parse(json.dumps(markers)))
    except Invalid as error:
        raise ValueError(f"a run can't carry its special tokens or chat template: {error}") from None


def _marker_ids(files: ModelFiles, inner: tokenizers.Tokenizer, key: str) -> list[int]:
    """Those that the model's settings give. Many keep a default id that is an ordinary token in their vocabulary."""
    given = [files.settings(name).get(key) for name in (CONFIG, "generation_config.json")]
    listed = [each for value in given for each in (value if isinstance(value, list) else [value])]
    added = inner.get_added_tokens_decoder()
    ids = [each for each in dict.fromkeys(listed) if isinstance(each, int) and 0 <= each < inner.get_vocab_size()]
    return [each for each in ids if each in added or _LIKE_A_MARKER.fullmatch(inner.id_to_token(each) or "")]


def _start(files: ModelFiles, loaded: Any, stated: dict[str, Any], bos: int | None) -> int | None:
    """The marker that the model has seen before each text."""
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
