"""Turns conversations into marked tokens: the ids that `transformers` gives, with what to learn and to route by."""

import json
from functools import cached_property

import numpy as np
import tokenizers

from dipaco.data.chat_template import BREAK, ChatTemplate, Span, default_template
from dipaco.data.conversation import Conversation
from dipaco.run.markers import Markers
from dipaco.run.model_config import ROUTING_TOKENS
from dipaco.run.token_marks import NOT_A_TARGET, ROUTED, STARTS, Marked


class ChatEncoder:
    def __init__(self, inner: tokenizers.Tokenizer, end: int, markers: Markers) -> None:
        self._inner, self._start = inner, markers.start
        spelled = inner.id_to_token
        start = "" if markers.start is None else str(spelled(markers.start))
        self.templates = {"default": default_template(start)} | markers.chat_templates
        roles = {str(role): str(spelled(token)) for role, token in (*markers.roles.items(), ("eos_token", end))}
        specials = [token.content for token in inner.get_added_tokens_decoder().values() if token.special]
        stops = [str(spelled(each)) for each in (end, *markers.stops)]
        self.template = ChatTemplate(self.templates, roles, [*specials, *stops], stops)

    def encode(self, conversation: Conversation, prompt: bool = False) -> Marked:
        """Raises `Refused` if the template does. A `prompt` ends with the header of an answer."""
        text, question, answers = self.template.render(conversation, prompt)
        tokens, offsets = _located(
            self._breaking if BREAK in text or self._inner.encode_special_tokens else self._inner, text
        )
        marks: Marked = np.full(len(tokens), NOT_A_TARGET)
        for answer in answers:
            marks[_within(offsets, answer)] = 0
        marks[:1] = STARTS | NOT_A_TARGET
        return self._routed(tokens, offsets, question) | marks

    def encode_written(self, text: str) -> Marked | None:
        """Encode a text that was written with the template beforehand, so that it too is routed by the user's words."""
        question = self.template.question_in(text)
        return self._routed(*_located(self._inner, text), question) if question else None

    def _routed(self, tokens: Marked, offsets: Marked, question: Span) -> Marked:
        """Mark the tokens that the question would start with as a document of its own."""
        started = int(tokens[:1].tolist() == [self._start])
        tokens[:started] |= ROUTED
        tokens[_within(offsets, question)][: ROUTING_TOKENS - started] |= ROUTED
        return tokens

    @cached_property
    def _breaking(self) -> tokenizers.Tokenizer:
        """A copy that looks for special tokens first, and only then deletes each `BREAK`."""
        content = json.loads(self._inner.to_str())
        steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}, content["normalizer"]]
        content["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        for token in content["added_tokens"]:
            token["normalized"] &= not token["special"]
        return tokenizers.Tokenizer.from_str(json.dumps(content))


def _located(tokenizer: tokenizers.Tokenizer, text: str) -> tuple[Marked, Marked]:
    """Return a text's ids, and the first character and the end of each."""
    (encoding,) = tokenizer.encode_batch([text], add_special_tokens=False)  # unlike `encode`, it releases the GIL
    return np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64).reshape(-1, 2)


def _within(offsets: Marked, span: Span) -> slice:
    """Return the tokens that have a character in the span."""
    return slice(np.searchsorted(offsets[:, 1], span[0], "right"), np.searchsorted(offsets[:, 0], span[1]))
