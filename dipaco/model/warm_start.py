"""Puts a pretrained model's weights into a path."""

from typing import Any

import torch
import transformers
from transformers.utils.logging import disable_progress_bar

from dipaco.model.path import PathModel
from dipaco.run.errors import DipacoError, plain
from dipaco.run.model_config import ROUTING_TOKENS
from dipaco.run.pretrained import SETTINGS, ModelFiles, reading

LOGIT_TOLERANCE = 1e-3  # of the largest; devices differ by far less
# What torch.compile and DistributedDataParallel put in the names of the weights.
_UNWRAPPED = {r"^(?:module\.|_orig_mod\.)+": "", r"_orig_mod\.": ""}


@torch.no_grad()
def load_pretrained(model: PathModel, source: str) -> None:
    """Copy the source's weights in, and check its logits. An untied path gets a tied source's embedding twice."""
    disable_progress_bar()
    with reading(source):
        files = ModelFiles.fetch(source, SETTINGS)
        files.weights()
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            files.folder,
            trust_remote_code=False,
            use_safetensors=True,
            dtype=torch.float32,
            key_mapping=_UNWRAPPED,
            ignore_mismatched_sizes=True,  # so that they come back in the report
            output_loading_info=True,
        )
        pretrained, report = loaded
        _require_every_weight(plain(source, 1000), report, model.config.vocabulary)
        for name, parameter in model.network.named_parameters():
            parameter.copy_(pretrained.get_parameter(name))
    # The manifest carries only some of a model's settings. This shows whether one of the others mattered.
    tokens = torch.linspace(0, model.config.vocabulary - 1, ROUTING_TOKENS).long()[None]
    theirs = pretrained(input_ids=tokens).logits
    ours = model.network(input_ids=tokens.to(model.device)).logits.cpu()
    if not (ours - theirs).abs().max() <= LOGIT_TOLERANCE * theirs.abs().max():
        raise DipacoError(
            f"A path with the weights of {plain(source, 1000)} doesn't give its logits: it has weights that aren't "
            "finite, or a setting that a run can't carry. Choose another model."
        )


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
