"""What the router sees: the seed model's last hidden state, averaged over a document's first tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from dipaco.data.tokenizer import Tokens
from dipaco.model.path import PathModel
from dipaco.run.model_config import ROUTING_TOKENS

Features = NDArray[np.float32]
BATCH_DOCUMENTS = 128


@torch.inference_mode()
def featurise(seed_model: PathModel, documents: Sequence[Tokens]) -> Features:
    features = np.empty((len(documents), seed_model.config.width), np.float32)
    for start in range(0, len(documents), BATCH_DOCUMENTS):
        prefixes = [document[:ROUTING_TOKENS] for document in documents[start : start + BATCH_DOCUMENTS]]
        # Attention is causal, so padding on the right changes nothing before it.
        padded = np.stack([np.pad(prefix, (0, ROUTING_TOKENS - len(prefix))) for prefix in prefixes])
        states = seed_model.hidden_states(seed_model.tensor(padded)).cpu().numpy()
        for row, prefix in enumerate(prefixes):
            features[start + row] = states[row, : len(prefix)].mean(axis=0)
    return features
