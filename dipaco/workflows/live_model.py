"""A run's model for many prompts in turn. It is built once, and each prompt gets the weights of the latest snapshot.

The device holds one path, and any base once. Modules that were used lately wait in RAM.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from dipaco.averaging.log import Log
from dipaco.averaging.state import State
from dipaco.data.conversation import Conversation, Turn
from dipaco.data.tokenizer import Tokenizer, Tokens
from dipaco.model.device import compute_repeatably
from dipaco.model.memory import require_room_to_infer, window_for
from dipaco.model.path import PathModel
from dipaco.model.sampling import Sampling
from dipaco.routing.routed_model import RoutedModel
from dipaco.run.errors import DipacoError, Missing
from dipaco.run.folder import RunFolder
from dipaco.run.serving_defaults import CACHE_GB
from dipaco.run.store import Blob
from dipaco.storage.states import States
from dipaco.workflows.following import Follower, Snapshot
from dipaco.workflows.generate import BadPrompt, Continuation, continue_tokens, encode_prompt, first_path, path_named
from dipaco.workflows.load_model import Stop, best_stop, open_tokenizer, routed_model

logger = logging.getLogger(__name__)
Vector = NDArray[np.float32]


class NoSuchPath(DipacoError):
    """The path that was asked for isn't there, or no longer."""


class WeightCache:
    """The weights of recent modules by their digests, so paths share them, also across a split."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        self._weights: OrderedDict[Blob, Vector] = OrderedDict()  # the least recently used first

    @property
    def size_bytes(self) -> int:
        return sum(each.nbytes for each in self._weights.values())

    def get(self, digest: Blob, read: Callable[[], Vector]) -> Vector:
        weights = self._weights.pop(digest) if digest in self._weights else read()
        if weights.nbytes <= self._most_bytes:
            self._weights[digest] = weights
        while self.size_bytes > self._most_bytes:
            self._weights.popitem(last=False)
        return weights


@dataclass(eq=False)
class Reply:
    """An iterator over the pieces of a text, each sampled when it is asked for."""

    prompt_tokens: int
    fingerprint: str  # of the snapshot that writes it
    _continuation: Continuation = field(repr=False)
    _names: Sequence[str] = field(repr=False)
    text: str = ""  # so far

    def __iter__(self) -> "Reply":
        return self

    def __next__(self) -> str:
        self.text += (piece := next(self._continuation.pieces))
        return piece

    def read(self) -> str:
        """Sample the rest, and return the whole text."""
        return self.text + "".join(self)

    def close(self) -> None:
        """End it where it is, which frees its keys and values."""
        self._continuation.pieces = iter(())

    @property
    def paths(self) -> list[str]:
        return [self._names[each] for each in self._continuation.paths]

    @property
    def tokens(self) -> int:
        return self._continuation.tokens

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        return self._continuation.finish_reason


class LiveModel:
    """It writes one reply at a time, and a new one ends the last. Only one thread may use it."""

    def __init__(self, follower: Follower, device: torch.device, cache_bytes: float = CACHE_GB * 1e9) -> None:
        self.follower, self.cache = follower, WeightCache(cache_bytes)
        folder = follower.latest.folder
        compute_repeatably(folder.config.model, device)
        require_room_to_infer(folder.config.model, device)
        self._tokenizer, self.converses = _tokenizer_of(folder)
        self._model = PathModel.of_run(folder, device)
        if self._model.adapted:
            self._model.adapted.bypass_peft()
        self.window = window_for(folder.config.model, device, self._model.bits)
        self._loaded: dict[int, Blob] = {}  # the digest in each slot
        self._reply: Reply | None = None
        self._use(follower.latest)

    def encode(self, prompt: str) -> Tokens:
        """Tokenize a text or a `Conversation`, whose turns a base model takes as one text."""
        if isinstance(prompt, Conversation) and not self.converses:
            prompt = as_one_text(prompt.turns)
        try:
            return encode_prompt(self._tokenizer, prompt)
        except (DipacoError, KeyboardInterrupt) as error:
            if not isinstance(error, BadPrompt):  # the template's process may have ended, or still owe an answer
                self._tokenizer, _ = _tokenizer_of(self.follower.latest.folder)
            raise

    def reply(
        self,
        prompt: Tokens,
        tokens: int,
        sampling: Sampling,
        path: str | None = None,
        stop: Sequence[str] = (),
        is_wanted: Callable[[], bool] = lambda: True,
        routed_by: Tokens | None = None,
    ) -> Reply:
        """Start a reply. It keeps its snapshot to the end. `routed_by` is all of a conversation that was shortened."""
        if self._reply:
            self._reply.close()

        def start(snapshot: Snapshot) -> Continuation:
            if snapshot is not self._snapshot:
                self._use(snapshot)
            number = None if routed_by is None or path is not None else first_path(self._routed, routed_by)
            number = number if path is None else held_path(snapshot, path)
            return continue_tokens(self._routed, prompt, tokens, sampling, number, stop, is_wanted)

        try:
            continuation = start(self.follower.latest)
        except Missing:  # the folder has moved on since the last look
            continuation = start(self.follower.look())
        self._reply = Reply(len(prompt), self._snapshot.fingerprint, continuation, self._routed.path_names)
        return self._reply

    def _use(self, snapshot: Snapshot) -> None:
        folder, logs = snapshot.folder, snapshot.logs

        @cache
        def stop_of(path: int) -> Stop:
            self._loaded.clear()
            return best_stop(folder, self._model, logs, path)

        def load_path(path: int | None) -> None:
            if path is None:
                seeds = zip(folder.manifest.seeds, folder.topology.slots, strict=True)
                return self._load([(seed, partial(_read_seed, folder, seed, slot.size)) for seed, slot in seeds])
            ours = [logs[module] for module in folder.topology.paths[path].modules]
            rounds = stop_of(path).rounds if self.follower.early_stop else [log.round for log in ours]
            pairs = zip(ours, rounds, strict=True)
            self._load([(log.state_at(round), partial(_read, folder, log, round)) for log, round in pairs])

        routed = routed_model(folder, self._model, self._tokenizer, load_path)
        self._snapshot, self._routed = snapshot, _choosing_among(routed, snapshot.paths)

    def _load(self, modules: Sequence[tuple[Blob, Callable[[], Vector]]]) -> None:
        """Write the slots that differ. All are read first, so that a missing file leaves the model as it was."""
        changed = [
            (slot, digest, self.cache.get(digest, read))
            for slot, (digest, read) in enumerate(modules)
            if self._loaded.get(slot) != digest
        ]
        for slot, digest, weights in changed:
            self._loaded.pop(slot, None)  # Ctrl-C may cut the writing short
            self._model.write(slot, weights)
            self._loaded[slot] = digest


def held_path(snapshot: Snapshot, name: str) -> int:
    """Return the number of a path that the snapshot has."""
    try:
        number = path_named(snapshot.folder.topology, name)
    except DipacoError as error:
        raise NoSuchPath(str(error)) from None
    if number not in snapshot.paths:
        raise NoSuchPath(f"{snapshot.folder.path} lacks modules of path {name}. Leave the choice to the router.")
    return number


def as_one_text(turns: Sequence[Turn]) -> str:
    """Join turns for a base model. What it wrote goes on from the turn before, and any other turn starts a line."""
    text = ""
    for turn in turns:
        starts_line = turn["role"] != "assistant" and turn["content"] and text and not text.endswith("\n")
        text += "\n" + turn["content"] if starts_line else turn["content"]
    return text


def _tokenizer_of(folder: RunFolder) -> tuple[Tokenizer, bool]:
    """Return the run's tokenizer, and whether the model has learned conversations, here or before the run."""
    tokenizer, markers = open_tokenizer(folder), folder.manifest.markers
    if folder.config.is_chat:
        return tokenizer, True
    if markers and markers.chat_templates and (folder.config.model.init_from or markers.routes_chats):
        try:
            return tokenizer.for_corpus([], has_conversations=True), True
        except DipacoError as error:  # a run on text needs no template that works
            logger.warning("%s", error)
    return tokenizer, False


def _choosing_among(routed: RoutedModel, paths: Sequence[int]) -> RoutedModel:
    biases = np.where(np.isin(routed.path_of_shard, paths), routed.router.biases, np.float32(np.inf))
    return replace(routed, router=replace(routed.router, biases=biases))


def _read(folder: RunFolder, log: Log, round: int) -> Vector:
    return States(folder).at(log, round).weights


def _read_seed(folder: RunFolder, seed: Blob, size: int) -> Vector:
    return State.read(seed, size, folder.store.read_into).weights
