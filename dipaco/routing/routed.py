"""The whole DiPaCo model, for use: it routes a document, then runs one path."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dipaco.data.tokenizer import END_OF_DOCUMENT, Tokenizer, Tokens
from dipaco.model.path import IGNORED, PathModel
from dipaco.routing.features import featurise
from dipaco.routing.kmeans import Router
from dipaco.run.config import ROUTING_TOKENS
from dipaco.run.errors import DipacoError
from dipaco.run.progress import Progress

BATCH_TOKENS = 4096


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
        batches = self.tokenizer.encode_in_batches(texts)
        documents = [document for batch in batches for document in batch if len(document) > ROUTING_TOKENS]
        if not documents:
            raise DipacoError(f"No document has over {ROUTING_TOKENS} tokens, so none can be scored. Give longer ones.")
        routes = self.route(documents)
        tokens = sum(len(document) - ROUTING_TOKENS for document in documents)
        context = self.model.config.context
        nats, done = 0.0, 0
        for path in sorted(set(routes)):
            self.load_path(path)
            own = (document for document, route in zip(documents, routes, strict=True) if route == path)
            windows = np.concatenate([_windows(document, context) for document in own])
            for batch in self.model.tensor(windows).split(max(1, BATCH_TOKENS // context)):
                with torch.inference_mode():
                    nats += self.model.summed_loss(batch[:, 0], batch[:, 1]).item()
                done += int((batch[:, 1] != IGNORED).sum())
                progress("Scoring tokens", done, tokens)
        size = sum(self.tokenizer.byte_count(document[ROUTING_TOKENS:]) for document in documents)
        return Score(math.exp(nats / tokens), nats / math.log(2) / size, tokens, len(documents))

    def continue_text(self, prompt: str, tokens: int, seed: int = 0) -> tuple[int, str]:
        """The path that the prompt takes, and what it writes next."""
        (encoded,) = self.tokenizer.encode([prompt])
        (path,) = self.route([encoded])
        self.load_path(path)
        return path, self.tokenizer.decode(self.model.sample(encoded.tolist(), tokens, END_OF_DOCUMENT, seed))


def _windows(document: Tokens, context: int) -> Tokens:
    """Shaped (windows, 2, context): inputs and targets. Each scored token is a target exactly once."""
    padding = (0, -(len(document) - 1) % context)
    targets = np.pad(document[1:], padding, constant_values=IGNORED)
    targets[: ROUTING_TOKENS - 1] = IGNORED
    return np.stack([np.pad(document[:-1], padding).reshape(-1, context), targets.reshape(-1, context)], axis=1)
