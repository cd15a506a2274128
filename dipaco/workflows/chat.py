"""A conversation with a run's model, and its history."""

import logging
from bisect import bisect_left
from dataclasses import replace

from dipaco.data.conversation import Conversation, Turn
from dipaco.data.tokenizer import Tokens
from dipaco.model.sampling import Sampling
from dipaco.run.errors import DipacoError
from dipaco.workflows.generate import ANSWER_TOKENS, TEXT_TOKENS, BadPrompt
from dipaco.workflows.live_model import LiveModel, Reply, as_one_text, held_path

logger = logging.getLogger(__name__)
ROOM_TO_ANSWER = 0.25  # of the window, at most


class Chat:
    """Each message gets the model as its folder has it then."""

    def __init__(
        self,
        model: LiveModel,
        sampling: Sampling,
        tokens: int | None = None,
        system: str | None = None,
        path: str | None = None,
        raw: bool = False,
    ) -> None:
        self.continues_text = raw or not model.converses
        if tokens is not None and tokens < 1:
            raise DipacoError(f"A reply can't have {tokens} tokens. Give 1 or more.")
        if path is not None:
            held_path(model.follower.latest, path)
        self._model, self._sampling, self._path = model, sampling, path
        self._tokens = tokens or (TEXT_TOKENS if self.continues_text else ANSWER_TOKENS)
        self._system = [{"role": "system", "content": system}] if system else []
        self._exchanges: list[tuple[str, Reply]] = []
        self._sent = 0

    @property
    def history(self) -> list[Turn]:
        """The turns so far. A reply has as much as was read of it."""
        return self._turns(0)

    def clear(self) -> None:
        self._exchanges.clear()

    def send(self, message: str) -> Reply:
        """Start the reply to a message. For a model that continues text, an empty one asks for more."""
        if not self.continues_text and not message.strip():
            raise BadPrompt("The message is empty. Give a few words.")
        self._model.follower.look()
        whole = self._prompt(message, 0)
        prompt = whole if self.continues_text else self._shortened(message, whole)
        if len(prompt) > self._model.window:
            logger.warning("The model reads only the last %d tokens.", self._model.window)
        sampling = replace(self._sampling, seed=(self._sampling.seed + self._sent) % 2**64)
        routed_by = None if prompt is whole else whole
        reply = self._model.reply(prompt, self._tokens, sampling, self._path, routed_by=routed_by)
        self._exchanges.append((message, reply))
        self._sent += 1
        return reply

    def _shortened(self, message: str, whole: Tokens) -> Tokens:
        """Leave out whole exchanges, the oldest first, so that the template and the system turn stay intact."""
        room = self._model.window - min(self._tokens, int(ROOM_TO_ANSWER * self._model.window))
        if len(whole) <= room or not self._exchanges:
            return whole
        first = bisect_left(range(len(self._exchanges)), True, key=lambda at: len(self._prompt(message, at)) <= room)
        logger.warning("The model no longer sees the first %d of your messages, as its context is full.", first)
        return self._prompt(message, first)

    def _prompt(self, message: str, first: int) -> Tokens:
        turns = [*self._turns(first), {"role": "user", "content": message}]
        return self._model.encode(as_one_text(turns) if self.continues_text else Conversation(turns))

    def _turns(self, first: int) -> list[Turn]:
        turns = list(self._system)
        for message, reply in self._exchanges[first:]:
            turns += [{"role": "user", "content": message}, {"role": "assistant", "content": reply.text}]
        return turns
