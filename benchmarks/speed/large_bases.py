"""Models with the shapes of real large ones. Their weights are zeros, in a sparse file that takes no disk."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dipaco.run.presets import load_config

_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
SHAPES = {
    "Llama-3.1-8B": ("llama", 131_072, {"vocab_size": 128_256, "num_hidden_layers": 32, "intermediate_size": 14_336}),
    "Qwen3-8B": ("qwen3", 40_960, {"vocab_size": 151_936, "num_hidden_layers": 36, "intermediate_size": 12_288}),
}


def save_shape(folder, name, **changes):
    """Write the config.json alone, and return it."""
    family, positions, sizes = SHAPES[name]
    config = AutoConfig.for_model(family, **_8B | sizes | changes, max_position_embeddings=positions)
    config.tie_word_embeddings = False
    config.save_pretrained(folder)
    return config


def save_zeros(folder, name, **changes):
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(save_shape(folder, name, **changes))
    table, end = {}, 0
    for key, weight in network.named_parameters():
        start, end = end, end + 2 * weight.numel()
        table[key] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, end]}
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def settings_for(source, context=1024):
    one_path = [f"model.init_from={source}", "model.adapter_rank=16", "model.experts=[1]"]
    return [*one_path, f"model.context={context}", "training.batch_size=1", 'data.packing="chunks"']


def config_for(source, *changes, context=1024):
    return load_config("consumer", [*settings_for(source, context), *changes])
