"""Tiny pretrained models with random weights, saved as the hub has them."""

import json
from functools import cache

import tokenizers
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForCausalLM, TokenizersBackend

from dipaco.data.tokenizer import Tokenizer

VOCABULARY = 320  # more than the tokenizer has, as in Qwen
_ROTARY = {"intermediate_size": 24, "num_key_value_heads": 2, "rms_norm_eps": 1e-3, "attention_dropout": 0.5}
_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
SOURCES = {
    "llama": {
        **_ROTARY,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, **_BANDS},
    },
    "mistral": {**_ROTARY, "sliding_window": 64, "head_dim": 6},
    "qwen2": {**_ROTARY, "tie_word_embeddings": True},
    "qwen3": {**_ROTARY, "head_dim": 8, "attention_bias": True},
    "gpt2": {},
}


def save_source(folder, family, documents, **changes):
    """Returns the model. Its biases and norms are random too, so that one left behind shows."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4}
    settings = {**sizes, "max_position_embeddings": 100, "bos_token_id": 0, "eos_token_id": 0}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | SOURCES[family] | changes))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(mean=float((parameter == 1).all()), std=0.3, generator=generator)
    model.save_pretrained(folder)
    _tokenizer(tuple(documents[:20])).save_pretrained(folder)
    return model.eval()


def save_sharded_source(folder, documents):
    """Its weights are in several files, with an index."""
    model = save_source(folder, "qwen3", documents)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="40KB")
    return folder


@cache
def _tokenizer(documents):
    """It starts each text with a marker, as Llama's does."""
    inner = tokenizers.Tokenizer.from_str(Tokenizer.train(documents, 300).content.decode())
    inner.post_processor = processors.TemplateProcessing("<|end|> $A", special_tokens=[("<|end|>", 0)])
    return TokenizersBackend(tokenizer_object=inner, bos_token="<|end|>", eos_token="<|end|>")


def write_openings(file, documents, count=200):
    """A corpus that costs next to nothing to route."""
    file.write_text("".join(json.dumps({"text": text[:300]}) + "\n" for text in documents[:count]))
    return file


def settings(*changes):
    return [word for change in changes for word in ("--set", change)]
