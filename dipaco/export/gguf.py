"""One path as a GGUF file for llama.cpp, with a Modelfile for Ollama."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    MODEL_ARCH,
    MODEL_ARCH_NAMES,
    GGMLQuantizationType,
    GGUFWriter,
    LlamaFileType,
    RopeScalingType,
    get_tensor_name_map,
    quantize,
)
from numpy.typing import NDArray

from dipaco.data.tokenizer import Tokenizer
from dipaco.export.checkpoint import Checkpoint
from dipaco.export.gguf_tokenizer import add_tokenizer, pre_tokenizer_of
from dipaco.export.ollama import modelfile
from dipaco.model.adapters import checked_empty_base
from dipaco.model.network import build_network
from dipaco.run.base_model import Bits
from dipaco.run.errors import DipacoError, plain
from dipaco.run.folder import RunFolder

ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
}
TYPES = {16: GGMLQuantizationType.F16, 8: GGMLQuantizationType.Q8_0, 4: GGMLQuantizationType.Q4_0}
CONVERTED_AT_ONCE = 1 << 22  # values
_CONVERTER = "Export it without --format, and give that folder to llama.cpp's convert_hf_to_gguf.py."


def file_name(bits: Bits) -> str:
    return f"model-{TYPES[bits].name}.gguf"


def require_exportable(folder: RunFolder, tokenizer: Tokenizer) -> None:
    model = folder.config.model
    if model.family not in ARCHITECTURES:
        raise DipacoError(f"--format gguf covers {', '.join(ARCHITECTURES)}, and this is {model.family}. {_CONVERTER}")
    with torch.device("meta"):
        config = (checked_empty_base(model) if model.base else build_network(model)).config
    rope = config.rope_parameters["rope_type"]
    scalings = ("default", "linear", *["llama3"] * (ARCHITECTURES[model.family] == MODEL_ARCH.LLAMA))
    for is_unusual, what in [
        (config.hidden_act != "silu", f"the activation {config.hidden_act}"),
        (rope not in scalings, f"rotary positions of type {rope}"),
        (model.family == "qwen3" and config.attention_bias, "biases in attention"),
    ]:
        if is_unusual:
            raise DipacoError(f"--format gguf doesn't cover a {model.family} model with {plain(what)}. {_CONVERTER}")
    if not pre_tokenizer_of(tokenizer):
        remedy = _CONVERTER if model.init_from else "For a GGUF file, make a run with data.tokenizer=bpe."
        raise DipacoError(f"llama.cpp wouldn't split text as this run's tokenizer does. {remedy}")


def write(folder: RunFolder, tokenizer: Tokenizer, checkpoint: Checkpoint, bits: Bits, out: Path) -> None:
    config, architecture = checkpoint.network.config, ARCHITECTURES[folder.config.model.family]
    names = get_tensor_name_map(architecture, config.num_hidden_layers)
    rope = {"rope_freqs.weight": _rope_factors(checkpoint)} if config.rope_parameters["rope_type"] == "llama3" else {}
    shapes = {str(names.get_name(name, (".weight", ".bias"))): shape for name, shape in checkpoint.shapes().items()}

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for name, (_, tensor) in zip(shapes, checkpoint.tensors(), strict=True):
            if architecture == MODEL_ARCH.LLAMA and (".attn_q." in name or ".attn_k." in name):
                # Its rotary positions pair neighbours, where transformers pairs a head's two halves.
                tensor = tensor.unflatten(0, (-1, 2, _head_width(config) // 2)).transpose(1, 2).reshape(tensor.shape)
            yield name, tensor
        yield from rope.items()

    with closing(GGUFWriter(out / file_name(bits), MODEL_ARCH_NAMES[architecture])) as writer:
        writer.add_name(f"DiPaCo run {folder.id[:12]}")
        writer.add_file_type(LlamaFileType[f"MOSTLY_{TYPES[bits].name}"])
        writer.add_quantization_version(GGML_QUANT_VERSION)
        _add_shape(writer, config)
        add_tokenizer(writer, tokenizer, config.vocab_size, config.bos_token_id)
        for name, shape in (shapes | {name: each.shape for name, each in rope.items()}).items():
            values, size = GGML_QUANT_SIZES[kind := _type_of(name, shape, bits)]
            writer.add_tensor_info(name, shape, np.dtype(np.float32), math.prod(shape) // values * size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors():
            writer.write_tensor_data(_converted(tensor, _type_of(name, tensor.shape, bits)))
    (out / "Modelfile").write_text(modelfile(tokenizer, file_name(bits)), encoding="utf-8")


def _add_shape(writer: GGUFWriter, config: Any) -> None:
    # llama.cpp has no sliding window for these families, and within one attention is the ordinary kind.
    positions = config.max_position_embeddings
    writer.add_context_length(min(positions, getattr(config, "sliding_window", None) or positions))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for add in writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count:
        add(_head_width(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _rope_factors(checkpoint: Checkpoint) -> torch.Tensor:
    """Return what llama.cpp is to divide each rotary frequency by."""
    config, width = checkpoint.network.config, _head_width(checkpoint.network.config)
    unscaled: torch.Tensor = config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
    return unscaled / checkpoint.network.get_buffer("model.rotary_emb.inv_freq")


def _type_of(name: str, shape: torch.Size, bits: Bits) -> GGMLQuantizationType:
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    kind = TYPES[bits if name.startswith("blk.") else max(bits, 8)]  # 4 bits would cost the head much
    return TYPES[16] if shape[1] % GGML_QUANT_SIZES[kind][0] else kind  # a row must be whole blocks


def _converted(tensor: torch.Tensor, kind: GGMLQuantizationType) -> NDArray[Any]:
    parts = tensor.split(max(1, CONVERTED_AT_ONCE // tensor[0].numel()))
    return np.concatenate([quantize(each.float().numpy(), kind) for each in parts])
