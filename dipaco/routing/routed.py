"""The whole DiPaCo model, for use: it routes a document, then runs one path."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from dipaco.data.tokenizer import Tokenizer, Tokens, in_batches
from dipaco.model.path import IGNORED, PathModel
from dipaco.routing.features import featurise
from dipaco.routing.kmeans import Router
from dipaco.run.errors import DipacoError
from dipaco.run.model_config import ROUTING_TOKENS
from dipaco.run.progress import Progress

BATCH_TOKENS = 4096
GROUP_CHARACTERS = 32_000_000  # in memory at once; each group loads every path again


@dataclass(frozen=True)
class Score:
    perplexity: float
    bits_per_byte: float
    tokens: int
    documents: int


@dataclass(frozen=True)
class RoutedModel:
    model: PathModel
    tokenizer: Tokenizer
    router: Router
    load_path: Callable[[int | None], None]  # writes a path's weights into `model`; None is the seed model

    def route(self, documents: Sequence[Tokens]) -> list[int]:
        self.load_path(None)
        return self.router.route(featurise(self.model, documents))

    def score(self, texts: Iterable[str], progress: Progress) -> Score:
        """Score every token after a document's 32nd: the router has seen the ones before."""
        nats, tokens, size, count = 0.0, 0, 0, 0
        for group in in_batches(texts, GROUP_CHARACTERS):
            documents = []
            for text, document in zip(group, chain.from_iterable(self.tokenizer.encode_in_batches(group)), strict=True):
                if len(document) > ROUTING_TOKENS:
                    documents.append(document)
                    size += len(text.encode()) - len(self.tokenizer.decode(document[:ROUTING_TOKENS].tolist()).encode())
            total = tokens + sum(len(document) - ROUTING_TOKENS for document in documents)
            count += len(documents)
            for loss, scored in self._losses(documents):
                nats, tokens = nats + loss, tokens + scored
                progress("Scoring tokens", tokens, total)
        if not count:
            raise DipacoError(f"No document has over {ROUTING_TOKENS} tokens, so none can be scored. Give longer ones.")
        return Score(math.exp(nats / tokens), nats / math.log(2) / max(1, size), tokens, count)

    def _losses(self, documents: Sequence[Tokens]) -> Iterator[tuple[float, int]]:
        routes, context = self.route(documents), self.model.config.context
        for path in sorted(set(routes)):
            self.load_path(path)
            own = (document for document, route in zip(documents, routes, strict=True) if route == path)
            windows = np.concatenate([_windows(document, context) for document in own])
            for batch in self.model.tensor(windows).split(max(1, BATCH_TOKENS // context)):
                with torch.inference_mode():
                    loss = self.model.summed_loss(batch[:, 0], batch[:, 1]).item()
                yield loss, int((batch[:, 1] != IGNORED).sum())

    def continue_text(self, prompt: str, tokens: int, seed: int = 0) -> tuple[int, str]:
        """The path that the prompt takes, and what it writes next."""
        (encoded,) = self.tokenizer.encode([prompt])
        if not len(encoded):
            raise DipacoError("The prompt has no tokens, and the router needs some. Give a few words.")
        (path,) = self.route([encoded])
        self.load_path(path)
        written = self.model.sample(encoded.tolist(), tokens, self.tokenizer.end_of_document, seed)
        return path, self.tokenizer.decode(written)


def _windows(document: Tokens, context: int) -> Tokens:
    """Shaped (windows, 2, context): inputs and targets. Each scored token is a target exactly once."""
    padding = (0, -(len(document) - 1) % context)
    targets = np.pad(document[1:], padding, constant_values=IGNORED)
    targets[: ROUTING_TOKENS - 1] = IGNORED
    return np.stack([np.pad(document[:-1], padding).reshape(-1, context), targets.reshape(-1, context)], axis=1)
