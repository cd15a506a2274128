"""Writes a conversation with a chat template, and finds the user's first words and the assistant's turns in the text.

Few templates mark the assistant's turns, and some rewrite earlier ones, so the text of a conversation's start is not
the start of its text. Instead, a trial conversation shows what a template puts around turns, and that is searched for.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from dipaco.data.conversation import Conversation, Turn, is_answer, words_of
from dipaco.data.template_process import OverLimit, Refused, TemplateProcess
from dipaco.run.errors import DipacoError, plain

BREAK = "\ufdd0"  # a noncharacter. Inside the spelling of a special token, it makes that ordinary text
_TRIAL = [{"role": role, "content": f"Trial{number}x"} for number, role in enumerate(["user", "assistant"] * 2)]
_TRIAL_FUNCTION = {"type": "function", "id": "trial0000", "function": {"name": "trial", "arguments": {"a": "Trial4x"}}}
_TRIAL_CALL = {"role": "assistant", "content": "", "tool_calls": [_TRIAL_FUNCTION]}
_TRIAL_RESULT = {"role": "tool", "name": "trial", "tool_call_id": "trial0000", "content": "Trial5x"}
_REMEDY = "Mend it in the model's folder and make a new run, or tell the run's organiser."

Span = tuple[int, int]


def default_template(start: str) -> str:
    """Return the template for a tokenizer that has none. It needs no token but those that start and end a text."""
    return (f"{{{{ {json.dumps(start, ensure_ascii=False)} }}}}" if start else "") + (
        "{% if tools %}Tools:\n{{ tools | tojson }}\n\n{% endif %}"
        "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content or '' }}"
        "{% for call in message.tool_calls or [] %}"
        "{{ '\\n' if message.content or not loop.first }}{{ call.function | tojson }}{% endfor %}"
        "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}Assistant:\n{% endif %}"
    )


class Rendered(NamedTuple):
    text: str
    question: Span  # the user's first words
    answers: list[Span]  # each with the marker that ends it


class ChatTemplate:
    """A tokenizer's chat template. Threads may share it."""

    def __init__(
        self, templates: Mapping[str, str], roles: Mapping[str, str], specials: Sequence[str], stops: Sequence[str]
    ) -> None:
        """`roles` are the special tokens that a template may name, and `stops` those that end a generated text."""
        self._templates = dict(templates)
        self._process = TemplateProcess(self._templates)
        self._roles = roles
        self._special = _any_of(specials)
        try:
            self._study(stops)
        except Refused as error:
            cause = plain(str(error))
            raise DipacoError(f"The chat template can't write a plain conversation ({cause}). {_REMEDY}") from None

    def _study(self, stops: Sequence[str]) -> None:
        """Learn what the template puts around turns, and which turns it has no place for."""
        whole = self._text(_TRIAL)
        if len(gaps := re.split(r"Trial\dx", whole)) != len(_TRIAL) + 1:
            raise Refused("it doesn't write each turn once")
        asked, prompted = (self._text(_TRIAL[:1], prompt=each).partition("Trial0x")[2] for each in (False, True))
        self._to_answer = _common_start(gaps[1], gaps[3], prompted)  # from a user's words to the answer
        self._answer_header = self._to_answer[len(_common_start(asked, prompted)) :]
        self._user_header = gaps[2][len(_common_start(gaps[2], gaps[4])) :]
        if not self._user_header.strip():  # the last turn ends as if another came
            self._user_header = gaps[2]
        self.turn_ends = self._special.findall(gaps[4])[:1]
        earlier_ends = self._special.findall(gaps[2])[: len(self.turn_ends)]
        self._end = _any_of([*stops, *self.turn_ends, *earlier_ends])
        self._last_end = "" if self.turn_ends else stops[0]  # or the model would never learn to stop
        self._structure = _any_of([*stops, *self._special.findall(whole)])
        self._has_system = self._writes([{"role": "system", "content": "Trial4x"}, *_TRIAL], "Trial4x")
        self._has_calls = self._writes([_TRIAL[0], _TRIAL_CALL], "Trial4x")
        self._has_results = self._writes([_TRIAL[0], _TRIAL_CALL, _TRIAL_RESULT, _TRIAL[1]], "Trial5x")

    def render(self, conversation: Conversation, prompt: bool) -> Rendered:
        """Raises `Refused`. A `prompt` ends with the header of an answer."""
        turns = [self._escaped_turn(self._supported(turn)) for turn in conversation.turns]
        tools = _escaped(list(conversation.tools), self._special)
        text = self._text(turns if self._has_system else _without_system(turns), tools, prompt)
        text += self._last_end if turns and turns[-1]["role"] == "assistant" and not prompt else ""
        found = list(zip(turns, self._spans(text, turns), strict=True))
        questions = [span for turn, span in found if span and turn["role"] == "user"]
        if not questions:
            raise Refused("it doesn't write the user's words")
        return Rendered(text, questions[0], [span for turn, span in found if span and is_answer(turn)])

    @property
    def around_question(self) -> tuple[str, str]:
        """The header of a user's turn, and the text from its words to the answer."""
        return self._user_header.strip(), self._to_answer.strip()

    def question_in(self, text: str) -> Span | None:
        """Find the user's first words in a text that was written with this template beforehand."""
        header, trailer = self.around_question
        start = text.find(header) if header and trailer else -1
        if start < 0 or (start and not self._special.match(text)) or (end := text.find(trailer, start)) < 0:
            return None
        words = text[start + len(header) : end]
        return (end - len(words.lstrip()), end - len(words) + len(words.rstrip())) if words.strip() else None

    def _spans(self, text: str, turns: Sequence[Turn]) -> Iterator[Span | None]:
        """Yield where each turn is, or None for one that has no words or that the template has changed."""
        at = 0
        for turn, following in zip(turns, [*turns[1:], None], strict=False):
            if turn["role"] == "assistant":
                span = self._answer(text, turn["content"].strip(), at)
            elif turn["role"] == "user":
                is_answered = following is None or following["role"] == "assistant"
                span = _find(text, turn["content"], at, self._to_answer if is_answered else "")
            else:  # a template may move a system turn, so only what follows at once is taken for it
                span = _find(text, turn["content"], at, "")
                span = span if span and not self._passes_an_answer(text, at, span[0]) else None
            at = span[1] if span else at
            yield span

    def _answer(self, text: str, words: str, at: int) -> Span | None:
        start = None
        if (trailer := text.find(self._to_answer, at)) >= 0 and not text[at:trailer].strip():
            start = trailer + len(self._to_answer)
        elif self._answer_header and (header := text.find(self._answer_header, at)) >= 0:
            # After a tool's result, an answer may go on with no header. This one is then a later turn's.
            asked = text.find(self._user_header, at, header)
            start = None if words and asked >= 0 and words in text[at:asked] else header + len(self._answer_header)
        said = text.find(words, start or at) if words else -1
        if said >= 0 and self._passes_an_answer(text, start or at, said):  # those are a later turn's words
            said = -1
        if start is None and said < 0:
            return None
        start = said if start is None else start
        after = said + len(words) if said >= 0 else start
        end = self._end.search(text, after)
        return start, end.end() if end and not self._passes_an_answer(text, after, end.start()) else after

    def _passes_an_answer(self, text: str, start: int, end: int) -> bool:
        return bool(self._to_answer.strip()) and text.find(self._to_answer, start, end) >= 0

    def _supported(self, turn: Turn) -> Turn:
        """If the template has no place for them, make a tool call the assistant's words, and a result the user's."""
        if "tool_calls" in turn and not self._has_calls:
            return {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": words_of(turn)}
        if turn["role"] == "tool" and not self._has_results:
            return {"role": "user", "content": turn["content"]}
        return turn

    def _escaped_turn(self, turn: Turn) -> Turn:
        """Make the special tokens that a turn spells ordinary text. An answer may use those that bound no turn."""
        escaped: Turn = _escaped(turn, self._structure if turn["role"] == "assistant" else self._special)
        return escaped

    def _writes(self, turns: Sequence[Turn], words: str) -> bool:
        with suppress(Refused):
            return words in self._text(turns)
        return False

    def _text(self, turns: Sequence[Turn], tools: Any = None, prompt: bool = False) -> str:
        name = "tool_use" if tools or any("tool_calls" in turn for turn in turns) else "default"
        variables = {"messages": turns, "tools": tools or None, "documents": None, "add_generation_prompt": prompt}
        try:
            return self._process.render(name if name in self._templates else "default", {**self._roles, **variables})
        except OverLimit as error:
            raise DipacoError(f"The chat template {error}, so it can't be used. {_REMEDY}") from None


def _common_start(*texts: str) -> str:
    columns = zip(*texts, strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, set(tokens)), key=len, reverse=True))) or "(?!)")


def _escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return tokens.sub(lambda found: found[0][0] + BREAK + found[0][1:], value.replace(BREAK, ""))
    if isinstance(value, dict):
        return {_escaped(key, tokens): _escaped(each, tokens) for key, each in value.items()}
    return [_escaped(each, tokens) for each in value] if isinstance(value, list) else value


def _without_system(turns: Sequence[Turn]) -> list[Turn]:
    """Put the words of each system turn before those of the next user's turn."""
    kept, waiting = [], []
    for turn in turns:
        if turn["role"] == "system":
            waiting.append(turn["content"])
        elif turn["role"] == "user":
            kept.append(turn | {"content": "\n\n".join([*waiting, turn["content"]])})
            waiting = []
        else:
            kept.append(turn)
    return kept


def _find(text: str, content: str, at: int, trailer: str) -> Span | None:
    """Find a turn's words. A short turn may also occur in the template's own text, but not with its `trailer`."""
    if words := content.strip():
        for wanted in (content.lstrip() + trailer, words + trailer, words):
            if (start := text.find(wanted, at)) >= 0:
                return start, start + len(words)
    return None
