"""A reply as OpenAI's completion objects: whole, or as server-sent events."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from dipaco.serving.errors import ApiError
from dipaco.serving.requests import Asked, ChatRequest
from dipaco.serving.worker import Job

Json = dict[str, Any]


class Completion:
    def __init__(self, asked: Asked, job: Job) -> None:
        self._asked, self._job = asked, job
        self._is_chat = isinstance(asked, ChatRequest)
        self._id, self._created = f"{'chat' * self._is_chat}cmpl-{secrets.token_hex(12)}", int(time.time())

    def whole(self) -> Json:
        reply = self._job.reply
        said = {"message": {"role": "assistant", "content": reply.text}} if self._is_chat else {"text": reply.text}
        return self._object([_choice(said, reply.finish_reason)], self._usage())

    async def events(self, piece: str | None) -> AsyncIterator[str]:
        """Yield the stream, from its first piece on."""
        if self._is_chat:
            yield _event(self._object([_choice({"delta": {"role": "assistant", "content": ""}})]))
        try:
            while piece is not None:
                yield self._chunk(piece)
                piece = await self._job.next_piece()
        except ApiError as error:
            yield _event(error.body)
            return
        yield self._chunk("", self._job.reply.finish_reason)
        if self._asked.stream_options and self._asked.stream_options.include_usage:
            yield _event(self._object([], self._usage()))
        yield "data: [DONE]\n\n"

    def _chunk(self, text: str, finish_reason: str | None = None) -> str:
        said: Json = {"delta": {"content": text} if text else {}} if self._is_chat else {"text": text}
        return _event(self._object([_choice(said, finish_reason)]))

    def _object(self, choices: list[Json], usage: Json | None = None) -> Json:
        kind = "chat.completion" + ".chunk" * self._asked.stream if self._is_chat else "text_completion"
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._asked.model,
            "system_fingerprint": self._job.reply.fingerprint,
            "choices": choices,
            "usage": usage,
            "paths": self._job.reply.paths,
        }

    def _usage(self) -> Json:
        given, written = self._job.reply.prompt_tokens, self._job.reply.tokens
        return {"prompt_tokens": given, "completion_tokens": written, "total_tokens": given + written}


def _choice(said: Json, finish_reason: str | None = None) -> Json:
    return {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
