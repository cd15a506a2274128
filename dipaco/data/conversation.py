"""A conversation: turns in the form that chat templates take, whatever form the source had."""

import json
from collections.abc import Sequence
from typing import Any, Self

Turn = dict[str, Any]
"""It has a `role` and a `content`, which is a string, and may have `tool_calls` and the like."""


class Labelled(str):
    """A document that may carry one value of its record, by which `eval` reports. The value is never stored."""

    label: str | None = None


class Conversation(Labelled):
    """A document with turns. As a string it is their words, so it is measured, hashed and held out as any text is."""

    turns: Sequence[Turn]
    tools: Sequence[Any]  # that the assistant may call, as JSON schemas

    def __new__(cls, turns: Sequence[Turn], tools: Sequence[Any] = ()) -> Self:
        self = super().__new__(cls, "\n\n".join(map(words_of, turns)))
        self.turns, self.tools = turns, tools
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.turns, self.tools


def words_of(turn: Turn) -> str:
    """Return a turn's content, and then each of its tool calls as a line of JSON."""
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in turn.get("tool_calls", ())]
    return "\n".join(filter(None, [turn["content"], *calls]))


def is_answer(turn: Turn) -> bool:
    """Return whether a turn is one to learn from."""
    return turn["role"] == "assistant" and turn.get("weight") != 0 and bool(words_of(turn).strip())
