"""Puts a pretrained model's weights into a path."""

from typing import Any

import torch
import transformers
from transformers.utils.logging import disable_progress_bar

from dipaco.model.path import PathModel
from dipaco.run.errors import DipacoError, plain
from dipaco.run.model_config import ROUTING_TOKENS
from dipaco.run.pretrained import reading

LOGIT_TOLERANCE = 1e-3  # of the largest; devices differ by far less


@torch.no_grad()
def load_pretrained(model: PathModel, source: str) -> None:
    """An untied path gets a tied source's embedding twice."""
    disable_progress_bar()
    with reading(source) as arguments:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            **arguments, use_safetensors=True, dtype=torch.float32, output_loading_info=True
        )
        pretrained, report = loaded
        if missing := sorted(report["missing_keys"]):  # transformers would fill them with noise
            raise ValueError(f"its files lack {missing[0]}")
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
