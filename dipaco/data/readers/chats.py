"""Recognises records of chat data, and turns each into a `Conversation`. docs/reference/sources.md has the forms."""

import ast
import json
import re
import warnings
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from dipaco.data.conversation import Conversation, Turn, is_answer
from dipaco.data.readers.reading import (
    MAX_NESTING,
    MAX_RECORD_CHARACTERS,
    NO_TEXT,
    TOO_LONG,
    LeftOut,
    Reading,
    Row,
    is_deeper,
)
from dipaco.run.errors import plain

MAX_TURNS = 10_000
LISTS_OF_TURNS = ("messages", "conversations", "conversation")
# The user's field, those that may answer it, and the one that may add to it.
_PAIRS = (("instruction", ("output", "response"), ("input", "context")), ("prompt", ("completion", "response"), ()))
_LOOSE_PAIRS = (  # text has fields of these names too
    ("question", ("answer", "response"), ("context",)),
    ("query", ("answer", "response"), ("context",)),
    ("input", ("output",), ()),
    ("user", ("assistant",), ()),
)
_ALIASES = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bot model ai bard bing function_call tool_call",
    "tool": "tool function observation ipython tool_response function_response",
}
ROLES = {alias: role for role, aliases in _ALIASES.items() for alias in aliases.split()}
ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_KEPT_KEYS = ("name", "tool_call_id", "reasoning_content", "thinking", "weight")
_SPELLED_TURNS = re.compile(r"""\s*\[\s*\{\s*["']""")
_BETWEEN_ITEMS = re.compile(r"\}\n +\{")  # NumPy prints an array without commas, and pandas saves that
_SHAPE = 'Make each turn look like {"role": "user", "content": "..."}'


class BadChat(ValueError):
    """Its arguments are the cause, which reads well after a record's place, and the remedy."""


def chat_fields(names: Collection[str], has_text: bool) -> dict[str, str]:
    """Return the field for each part of a conversation, or nothing if these folded names are not those of chat data."""

    def first(*choices: str) -> str:
        return next((each for each in choices if each in names), "")

    pairs = (
        {"user": user, "assistant": first(*answers), "input": first(*more), "history": first("history")}
        for user, answers, more in (_PAIRS if has_text else _PAIRS + _LOOSE_PAIRS)
        if user in names and first(*answers)
    )
    if not (found := {"turns": turns} if (turns := first(*LISTS_OF_TURNS)) else next(pairs, {})):
        return {}
    found |= {"system": first("system", "system_prompt"), "tools": first("tools")}
    return {part: name for part, name in found.items() if name}


def holds_turns(value: object) -> bool:
    """Return whether a value is meant as a list of turns: as such, as a list for each key, or spelled in a string."""
    if isinstance(value, str):
        return bool(_SPELLED_TURNS.match(value) and re.search(r"""["'](role|from|speaker)["']\s*:""", value))
    if isinstance(value, dict):
        return any(isinstance(value.get(key), list) for key in ROLE_KEYS)
    return isinstance(value, list) and any(isinstance(each, dict) and _first(each, ROLE_KEYS) for each in value)


def chat_row(number: int, parts: Mapping[str, object], reading: Reading) -> Row:
    """Turn the values of a record's `chat_fields` into a row."""
    try:
        conversation = conversation_of(parts)
        spelled = json.dumps([conversation.turns, conversation.tools], ensure_ascii=False)
    except BadChat as error:
        return reading.bad(number, *error.args)
    if not conversation.strip():
        return LeftOut(NO_TEXT, f"{reading.at(number)} has no text")
    if len(spelled) > MAX_RECORD_CHARACTERS:
        return reading.bad(number, TOO_LONG, "Split it")
    if not is_answered(conversation):
        return LeftOut("had no question with an answer", f"{reading.at(number)} has no user's turn that is answered")
    return reading.garbled(number, spelled) or conversation


def is_answered(conversation: Conversation) -> bool:
    turns = conversation.turns
    asked = next((at for at, turn in enumerate(turns) if turn["role"] == "user" and turn["content"].strip()), None)
    return asked is not None and any(map(is_answer, turns[asked:]))


def conversation_of(parts: Mapping[str, object]) -> Conversation:
    """Build a conversation from its parts, named as `chat_fields` names them. Raises `BadChat`."""
    turns = _history(parts.get("history")) + _turns(parts.get("turns"))
    if "user" in parts:
        asked, answer = parts["user"], parts["assistant"]
        if holds_turns(asked):
            turns += _turns(asked)
        else:
            texts = [_text(asked), _text(parts.get("input"))]
            turns.append({"role": "user", "content": "\n\n".join(filter(str.strip, texts))})
        turns += _turns(answer) if holds_turns(answer) else [{"role": "assistant", "content": _text(answer)}]
    if (system := _text(parts.get("system"))).strip() and turns and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    if len(turns) > MAX_TURNS:
        raise BadChat(f"has more turns than the limit of {MAX_TURNS:,}", "Split it")
    turns = [turn for turn in turns if turn["role"] != "system" or turn["content"].strip()]
    return Conversation(turns, [_plain_data(_parsed(each)) for each in _listed(parts.get("tools"), "tools")])


def _turns(value: object) -> list[Turn]:
    value = _parsed(value)
    if isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):  # as `datasets` stores them
        value = [dict(zip(value, each, strict=False)) for each in zip(*value.values(), strict=False)]
    return [_turn(_parsed(each)) for each in _listed(value, "turns")]


def _turn(given: object) -> Turn:
    if not isinstance(given, dict):
        raise BadChat("has a turn that is not an object", _SHAPE)
    given = {str(key).strip().lower(): value for key, value in given.items()}
    if not (named := str(_first(given, ROLE_KEYS) or "").strip().lower()):
        raise BadChat("has a turn with no role", _SHAPE)
    if named not in ROLES:
        raise BadChat(f"has a turn with the role {plain(named, 40)!r}", "Make it system, user, assistant or tool")
    calls = _listed(given.get("tool_calls") or given.get("function_call"), "tool calls")
    if not calls and given.keys().isdisjoint(_CONTENT_KEYS):
        raise BadChat("has a turn with no content", _SHAPE)
    role, content = ROLES[named], _first(given, _CONTENT_KEYS)
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(_plain_data(content), ensure_ascii=False)
    if named.endswith("_call"):  # ShareGPT gives a call a turn of its own
        calls, content = _listed(content, "tool calls"), None
    turn = {"role": role, "content": _text(content)} | ({"tool_calls": list(map(_call, calls))} if calls else {})
    return turn | {key: _plain_data(given[key]) for key in _KEPT_KEYS if given.get(key) is not None}


def _call(given: object) -> dict[str, Any]:
    """Return a tool call as templates take it, with its arguments as an object and not as a string of JSON."""
    call = _plain_data(_parsed(given))
    if not isinstance(call, dict) or not isinstance(function := call.get("function", call), dict):
        raise BadChat("has a tool call that is not an object", "Mend it")
    outer = call if "function" in call else {}
    return {"type": "function", **outer, "function": function | {"arguments": _parsed(function.get("arguments", {}))}}


def _history(value: object) -> list[Turn]:
    """Return the turns of Alpaca's earlier exchanges, each a pair of texts."""
    if holds_turns(value):
        return _turns(value)
    pairs = _listed(value, "history")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BadChat("has a history that is not pairs of a question and its answer", "Mend it")
    roles = ("user", "assistant")
    return [{"role": role, "content": _text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _text(content: object) -> str:
    """Return the text of a content, which may be a list of parts."""
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict):
        if not isinstance(content.get("text"), str):
            kind = plain(str(content.get("type") or "an object"), 40)
            raise BadChat(f"has {kind} where the text of a turn should be", "Give only text")
        return str(content["text"])
    return "" if content is None or content != content else str(content)  # pandas writes NaN for an empty cell


def _listed(value: object, what: str) -> list[Any]:
    value = _parsed(value)
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        return []
    if not isinstance(value, list | dict):
        raise BadChat(f"has no list where its {what} should be", "Give a list, in valid JSON")
    return value if isinstance(value, list) else [value]


def _parsed(value: object) -> object:
    """Return what a string spells in JSON or as Python prints it, as in a table's cell. Anything else is unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (_from_json, _from_python):
        try:
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if is_deeper(parsed, MAX_NESTING // 2):  # a call's arguments may be spelled inside spelled turns
            raise BadChat(f"has a string of JSON that is nested over the limit of {MAX_NESTING // 2} levels", "Mend it")
        return parsed
    return value


def _from_json(text: str) -> object:
    return json.loads(text, strict=False)


def _from_python(text: str) -> object:
    with warnings.catch_warnings(action="ignore"):  # of unknown escapes
        return json.loads(json.dumps(ast.literal_eval(_BETWEEN_ITEMS.sub("}, {", text))))


def _plain_data(value: Any) -> Any:
    """Return a value in JSON's types, and without the nulls with which Arrow fills the keys that only others have."""
    if isinstance(value, dict):
        return {str(key): _plain_data(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain_data, value))
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 and value.adjusted() < 100 else float(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _first(given: Mapping[str, object], keys: tuple[str, ...]) -> object:
    return next((given[key] for key in keys if given.get(key) is not None), None)
