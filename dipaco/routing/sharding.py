"""Sends documents to their paths, on every core. A document's path doesn't depend on which others come with it."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import TypeVar

import numpy as np
import torch

from dipaco.data.rows import padded, pieces_of
from dipaco.data.token_files import encode_probe
from dipaco.data.tokenizer import Tokenizer, Tokens
from dipaco.model.device import cores
from dipaco.routing.router import Featuriser, Router, draws
from dipaco.run.config import Config
from dipaco.run.manifest import MAX_PROBE_SEQUENCES
from dipaco.run.token_marks import ids_of

Task = TypeVar("Task")
Result = TypeVar("Result")


class Dispatcher:
    """Routes training documents, with the same result on any device and in any batch. Threads may share it."""

    def __init__(
        self, config: Config, router: Router, featuriser_on: Callable[[torch.device], Featuriser], device: torch.device
    ) -> None:
        self._config = config
        self._router = router
        self._on_cpu = featuriser_on(torch.device("cpu"))
        self._featurise = self._on_cpu if device.type == "cpu" else featuriser_on(device)
        self._turn = nullcontext() if device.type == "cpu" else threading.Lock()

    def route(self, documents: Sequence[Tokens]) -> list[int]:
        return [best for (best,) in self._best(documents, 1)]

    def training_paths(self, documents: Sequence[Tokens]) -> list[list[int]]:
        """Return, for each document, the `router.overlap` paths that train on it."""
        ranked = self._best(documents, self._config.router.overlap)
        return [self._mixed(document) or best for document, best in zip(documents, ranked, strict=True)]

    def _best(self, documents: Sequence[Tokens], top: int) -> list[list[int]]:
        """Return each document's `top` paths.

        The batch and the device change a feature's last bits, so a close call is decided again alone, on the CPU.
        """
        with self._turn:
            features = self._featurise(documents)
        ranks = self._router.rank(features)
        for number in self._router.close_calls(features, top):
            (ranks[number],) = self._router.rank(self._on_cpu([documents[number]]))
        return [ranked[:top].tolist() for ranked in ranks]

    def _mixed(self, document: Tokens) -> list[int]:
        """Return paths drawn by a document's hash, if it is in the `router.mix` share that ignores the router."""
        config = self._config
        if not config.router.mix:
            return []
        drawn = draws(f"mix {config.seed}", document, 1 + config.model.path_count)
        return (
            drawn[1:].argsort(kind="stable")[: config.router.overlap].tolist() if drawn[0] < config.router.mix else []
        )


def on_every_core(work: Callable[[Task], Result], items: Iterable[Task]) -> Generator[Result, None, None]:
    """Map `work` over items in order, a few at a time. Threads will do, as tokenizers and torch release the GIL."""
    pool = ThreadPoolExecutor(cores(), "prepare", torch.set_num_threads, (1,))
    under_way: deque[Future[Result]] = deque()
    threads = torch.get_num_threads()
    try:
        for item in items:
            under_way.append(pool.submit(work, item))
            if len(under_way) > cores() + 1:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def probe_files(
    config: Config, texts: list[str], tokenizer: Tokenizer, route: Callable[[Sequence[Tokens]], list[int]]
) -> Iterator[bytes]:
    """Yield each path's probe file, made of its held-out documents. Long ones are cut, so that many are in it."""
    probes: list[list[Tokens]] = [[] for _ in range(config.model.path_count)]
    documents, width = [each for each in tokenizer.encode(texts) if len(each)], config.model.context + 1
    end = tokenizer.end_of_document
    for document, path in zip(documents, route(documents), strict=True):
        probes[path].append(document)
    for probe in probes:
        share = max(1, MAX_PROBE_SEQUENCES // max(1, len(probe)))
        if config.is_chat:  # a row each, since padding costs no time and a probe needs many rows
            rows = padded([piece for each in probe for piece in pieces_of(each, width - 1, end)[:share]], width - 1)
        else:
            tokens = np.array([token for each in probe for token in (*ids_of(each[: share * width]), end)], np.int64)
            rows = tokens[: len(tokens) // width * width].reshape(-1, width)
        yield encode_probe(rows[:MAX_PROBE_SEQUENCES], config)
