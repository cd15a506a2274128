"""Finds the text that a chat template puts around turns, for programs that can't run the template."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dipaco.data.conversation import Conversation
from dipaco.data.template_process import Refused
from dipaco.data.tokenizer import Tokenizer
from dipaco.run.errors import DipacoError

_WORDS = "Trial0x"
_TOOL = {"type": "function", "function": {"name": "trial", "description": "", "parameters": {"properties": {}}}}


@dataclass(frozen=True)
class AroundTurns:
    to_user: str  # from the start of a conversation that has no system turn
    to_system: str  # from the start of one that has
    with_tools: str  # from the start of one that has tools, to the user's words
    system_to_user: str
    user_to_answer: str
    answer_to_user: str


def around_turns(tokenizer: Tokenizer) -> AroundTurns | None:
    """Return None for a run without a template that works, which one on plain text doesn't need."""
    if not (tokenizer.markers and tokenizer.markers.chat_templates):
        return None
    start = tokenizer.decode([] if tokenizer.start_of_document is None else [tokenizer.start_of_document], markers=True)

    def gaps(*roles: str, tools: Sequence[Any] = ()) -> list[str]:
        turns = [{"role": role, "content": _WORDS} for role in roles]
        text = tokenizer.chat.template.render(Conversation(turns, tools), prompt=True).text
        return text.removeprefix(start).split(_WORDS)  # the tokenizer adds that marker

    try:
        to_user, _, answer_to_user, user_to_answer = gaps("user", "assistant", "user")
        to_system, system_to_user, _ = gaps("system", "user")
    except (DipacoError, Refused, ValueError):
        return None
    with_tools = to_user
    with suppress(DipacoError, Refused):
        with_tools = gaps("user", tools=[_TOOL])[0]
    return AroundTurns(to_user, to_system, with_tools, system_to_user, user_to_answer, answer_to_user)
