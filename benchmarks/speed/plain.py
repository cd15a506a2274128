"""The baseline: a `transformers` model in the training loop of its manual, with fused AdamW."""

import torch
from torch.nn import functional


class PlainLoop:
    def __init__(self, network, training, precision, tokens_at_once, compiled=False, loss=None):
        self.network, self._clip_norm, self._precision = network, training.clip_norm, precision
        self._tokens_at_once = tokens_at_once
        loss = loss or _loss
        self._loss = torch.compile(loss, options={"compile_threads": 1}) if compiled else loss
        matrices = [each for each in network.parameters() if each.ndim > 1]
        vectors = [each for each in network.parameters() if each.ndim == 1]
        groups = [{"params": matrices, "weight_decay": training.weight_decay}, {"params": vectors, "weight_decay": 0}]
        self._optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self._scaler = torch.amp.GradScaler(network.device.type, enabled=precision == torch.float16)

    def step(self, sequences, learning_rate):
        batch, loss = torch.from_numpy(sequences).to(self.network.device), 0
        for part in batch.split(max(1, self._tokens_at_once // (batch.shape[1] - 1))):
            with torch.autocast(batch.device.type, self._precision, enabled=self._precision != torch.float32):
                share = self._loss(self.network, part) * len(part) / len(batch)
            self._scaler.scale(share).backward()
            loss += share.detach()
        self._scaler.unscale_(self._optimiser)
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), self._clip_norm)
        for group in self._optimiser.param_groups:
            group["lr"] = learning_rate
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()
        return loss


def _loss(network, batch):
    return functional.cross_entropy(network(input_ids=batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
