"""Puts a pretrained model's weights into a path."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from dipaco.run.base_network import class_of
from dipaco.run.errors import DipacoError, plain
from dipaco.run.model_config import ROUTING_TOKENS
from dipaco.run.pretrained import SETTINGS, ModelFiles, reading

LOGIT_TOLERANCE = 1e-3  # of the largest; devices differ by far less
# What torch.compile and DistributedDataParallel put in the names of the weights.
_UNWRAPPED = {r"^(?:module\.|_orig_mod\.)+": "", r"_orig_mod\.": ""}


@torch.no_grad()
def load_pretrained(network: PreTrainedModel, source: str) -> None:
    """Copy the source's weights in, and check its logits. An untied path gets a tied source's embedding twice."""
    with reading(source):
        files = ModelFiles.fetch(source, SETTINGS)
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
        pretrained = read_weights(config, files.weights(), plain(source, 1000), torch.float32)
        for name, parameter in network.named_parameters():
            parameter.copy_(pretrained.get_parameter(name))
    # The manifest carries only some of a model's settings. This shows whether one of the others mattered.
    tokens = torch.linspace(0, network.config.vocab_size - 1, ROUTING_TOKENS).long()[None]
    theirs = pretrained(input_ids=tokens).logits
    ours = network(input_ids=tokens.to(network.device)).logits.cpu()
    if not (ours - theirs).abs().max() <= LOGIT_TOLERANCE * theirs.abs().max():
        raise DipacoError(
            f"A path with the weights of {plain(source, 1000)} doesn't give its logits: it has weights that aren't "
            "finite, or a setting that a run can't carry. Choose another model."
        )


def read_weights(
    config: PreTrainedConfig, files: Sequence[Path], source: str, dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """Load a model on the CPU, by default as it is stored. Weights stored in `dtype` are mapped, not copied."""
    tensors = {name: each for file in files for name, each in safetensors.torch.load_file(file).items()}
    return from_tensors(config, tensors, source, dtype)


def from_tensors(
    config: PreTrainedConfig, tensors: dict[str, torch.Tensor], source: str, dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """transformers gets tensors and no folder, where it would also obey other files, such as an adapter's config."""
    disable_progress_bar()
    stored = max(tensors.values(), key=torch.numel).dtype
    loaded, report = class_of(config).from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype or (stored if stored in (torch.bfloat16, torch.float32) else torch.float16),
        key_mapping=_UNWRAPPED,
        ignore_mismatched_sizes=True,  # so that they come back in the report
        output_loading_info=True,
        use_kernels=False,  # or it may fetch native code from the hub, and run that
    )
    _require_every_weight(source, report, config.get_text_config().vocab_size)
    network: PreTrainedModel = loaded
    return network


def _require_every_weight(source: str, report: dict[str, Any], vocabulary: int) -> None:
    """Refuse a source with missing or misshapen weights, which transformers would initialise at random."""
    for name, stored, expected in sorted(report["mismatched_keys"]):
        if expected[0] == vocabulary and stored[1:] == expected[1:]:
            raise DipacoError(
                f"The weights of {source} have a vocabulary of {stored[0]:,}, but its config.json says {vocabulary:,}. "
                f"Set vocab_size there to {stored[0]}, or save the model again after `resize_token_embeddings`."
            )
        raise DipacoError(
            f"In {source}, {name} has the shape {list(stored)}, but its config.json makes it {list(expected)}. "
            "Give it the config.json that was saved with these weights."
        )
    if missing := sorted(report["missing_keys"]):
        more = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise DipacoError(
            f"The files of {source} lack {missing[0]}{more}. Give a whole language model, with its head, as "
            "`AutoModelForCausalLM` saves it."
        )
