"""The baseline for fine-tuning: one machine, peft on a float32 model, and the training loop of their manuals."""

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

from benchmarks.alone import CPU
from dipaco.data.batches import DataPosition
from dipaco.model.adapters import ALPHA
from dipaco.model.hub_kernels import import_bitsandbytes
from dipaco.model.micro_batches import IGNORED, regrouped


class PlainPeft:
    def __init__(self, source, config, rate, steps):
        import_bitsandbytes()
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(config.seed)
        lora = LoraConfig(r=config.model.adapter_rank, lora_alpha=ALPHA, target_modules="all-linear")
        self.network = get_peft_model(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), lora)
        self._trained = [each for each in self.network.parameters() if each.requires_grad]
        self._optimiser = torch.optim.AdamW(self._trained, rate, weight_decay=0, fused=True)
        self._schedule = get_linear_schedule_with_warmup(self._optimiser, steps // 20, steps)
        self._config, self._steps = config, steps

    def train(self, batches):
        position, config = DataPosition(), self._config
        for step in range(self._steps):
            batch, position = batches.take(position, step * config.training.tokens_per_path // self._steps)
            self.step(batch)

    def step(self, batch):
        inputs, targets = batch[:, :-1], batch[:, 1:]
        if self._config.is_chat:  # one conversation a row, padded to the longest, as the usual collator does
            inputs, targets = _in_one_batch(regrouped(batch, batch.size, CPU))
        logits = self.network(input_ids=torch.from_numpy(inputs), use_cache=False).logits
        functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(targets).flatten()).backward()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimiser.step()
        self._schedule.step()
        self._optimiser.zero_grad()

    @torch.no_grad()
    def copy_to(self, model):
        """Put its adapters in a `PathModel`, so that one scorer judges both."""
        for weights in model.mounted:
            for name, parameter in weights.parameters.items():
                parameter.copy_(self.network.base_model.model.get_parameter(name))


def _in_one_batch(parts):
    width = max(part.inputs.shape[1] for part in parts)

    def joined(arrays, value):
        return np.concatenate(
            [np.pad(each, ((0, 0), (0, width - each.shape[1])), constant_values=value) for each in arrays]
        )

    return joined([part.inputs for part in parts], 0), joined([part.targets for part in parts], IGNORED)
