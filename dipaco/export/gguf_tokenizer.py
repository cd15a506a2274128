"""Describes a tokenizer to llama.cpp, which has its own code for each way of splitting text.

Its converter knows a tokenizer by a hash of its output, and so refuses any that was newly trained. This reads the
tokenizer's own settings instead.
"""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from dipaco.data.tokenizer import Tokenizer
from dipaco.run.markers import Markers

_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SENTENCEPIECE = "default"
PRE_TOKENIZERS = {  # llama.cpp's names, by the steps before byte-level BPE
    ("words as bytes",): "gpt-2",
    ("digits", "words as bytes"): "smollm",
    (_LLAMA_3, "bytes"): "llama-bpe",
    (_LLAMA_3.replace("{1,3}", ""), "bytes"): "qwen2",
    (_TEKKEN, "bytes"): "tekken",
}


def pre_tokenizer_of(tokenizer: Tokenizer) -> str | None:
    """Return llama.cpp's name for how it splits text, or None if llama.cpp would give other ids."""
    content = json.loads(tokenizer.content)
    if content["model"]["type"] != "BPE" or not content["model"]["merges"]:
        return None
    normalizers = {each["type"] for each in _steps(content["normalizer"])}
    steps = tuple(map(_described, _steps(content["pre_tokenizer"])))
    if content["model"].get("byte_fallback"):
        return SENTENCEPIECE if normalizers <= {"Prepend", "Replace"} and steps in ((), ("Metaspace",)) else None
    return PRE_TOKENIZERS.get(steps) if normalizers <= {"NFC"} else None  # which nearly all text is in already


def add_tokenizer(writer: GGUFWriter, tokenizer: Tokenizer, vocabulary: int, bos_token_id: int) -> None:
    content, pre, markers = json.loads(tokenizer.content), pre_tokenizer_of(tokenizer), tokenizer.markers or Markers()
    assert pre
    tokens = {number: (text, TokenType.NORMAL) for text, number in content["model"]["vocab"].items()}
    for added in content["added_tokens"]:
        tokens[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    merges = [each.split(" ") if isinstance(each, str) else each for each in content["model"]["merges"]]
    listed = [tokens.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(vocabulary)]
    if pre == SENTENCEPIECE:
        listed = [(text, TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else kind) for text, kind in listed]
        # llama.cpp joins the pair whose result has the highest score, so an earlier merge gets a higher one.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text, _ in listed])
        steps = *_steps(content["normalizer"]), *_steps(content["pre_tokenizer"])
        writer.add_add_space_prefix(
            any(each["type"] == "Prepend" or each.get("prepend_scheme", "never") != "never" for each in steps)
        )
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_tokenizer_model("llama" if pre == SENTENCEPIECE else "gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([text for text, _ in listed])
    writer.add_token_types([kind for _, kind in listed])
    writer.add_bos_token_id(bos_token_id)
    writer.add_add_bos_token(tokenizer.start_of_document is not None)
    writer.add_eos_token_id(tokenizer.end_of_document)
    writer.add_add_eos_token(False)
    for add, stop in zip((writer.add_eot_token_id, writer.add_eom_token_id), markers.stops, strict=False):
        add(stop)
    if (unknown := tokenizer.unknown) is not None:
        writer.add_unk_token_id(unknown)
    writer.add_chat_template([{"name": name, "template": each} for name, each in markers.chat_templates.items()])


def _steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        return list(step.get("pretokenizers") or step.get("normalizers") or ())
    return [step] if step else []


def _described(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words as bytes" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    return str(step["type"])
