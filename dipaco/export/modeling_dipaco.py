"""A DiPaCo model: a router, and paths that share experts. It needs only torch and transformers.

Each path is an ordinary language model. The path that predicts a token follows from the tokens before it alone:

- The first tokens use the default path.
- Then the router chooses from those tokens. Some routers choose again at the start of each window.
- In a conversation it chooses from the user's first words, and that path is kept.

`forward` reads each window of `max_position_embeddings` tokens apart from the others, as the paths were trained and
scored. `generate` also attends to earlier windows, as far as a path's own positions reach.
"""

import hashlib
import inspect
import math
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

Ids = tuple[int, ...]


class DiPaCoConfig(PretrainedConfig):
    """`network` is the config of one path, and `paths` lists each path's expert for each of the `slots`.

    A slot gives the names and shapes of the parameters that an expert's flat tensor holds. An expert that isn't in
    `experts` is the network's own weights. With `adapter_scale`, experts are LoRA adapters on those weights.
    """

    model_type = "dipaco"


class Router(nn.Module):
    """Chooses the nearest centroid, with a bias for each."""

    centroids: torch.Tensor
    biases: torch.Tensor
    spellings: torch.Tensor

    def __init__(self, config: DiPaCoConfig) -> None:
        super().__init__()
        self.settings, self.chat, self.window = config.router, config.chat, config.max_position_embeddings
        shape = len(self.settings["paths"]), self.settings["width"]
        # The bits of float32 numbers, kept as integers so that loading in 16 bits doesn't round them.
        self.register_buffer("centroids", torch.zeros(shape, dtype=torch.int32))
        self.register_buffer("biases", torch.zeros(shape[0], dtype=torch.int32))
        if self.chat:
            self.register_buffer("spellings", torch.zeros(self.chat["spelling_bytes"], dtype=torch.uint8))

    def forward(self, features: torch.Tensor) -> int:
        centroids, biases = (each.view(torch.float32) for each in (self.centroids, self.biases))
        costs = (centroids * (centroids - 2 * features.to(centroids))).sum(1) + biases
        return int(self.settings["paths"][int(costs.argmin())])

    def readings(self, ids: Ids) -> dict[int, Ids]:
        """Return the positions at which a path is chosen, in order, each with the tokens that it is chosen from."""
        first, remembered = self.settings["first_tokens"], self.settings["remembered_tokens"]
        found = {first - 1: ids[:first]} if len(ids) >= first else {}
        for start in range(self.window, len(ids), self.window) if remembered else ():
            found[start] = ids[max(0, start + 1 - remembered) : start + 1]
        question = dict(self._question(ids)) if self.chat else {}
        return {at: read for at, read in found.items() if at < min(question, default=len(ids))} | question

    def _question(self, ids: Ids) -> Iterator[tuple[int, Ids]]:
        """Yield the user's first words as they grow, since no token shows that it is their last."""
        header, trailer, most = self.chat["header"], self.chat["trailer"], self.settings["first_tokens"]
        spelled = [self._spelled[each] for each in ids]
        text, ends = "".join(spelled), list(accumulate(map(len, spelled)))
        start = text.find(header) + len(header)
        if header not in text or not text[:start].startswith(tuple(self.chat["starts"])):
            return
        first, marker = bisect_right(ends, start), ids[:1] if ids[0] == self.chat["start_token_id"] else ()
        for at in range(first, len(ids)):
            words, ended, _ = text[start : ends[at]].partition(trailer)
            unsure = 0 if ended else max(size for size in range(len(trailer)) if words.endswith(trailer[:size]))
            read = marker + ids[first : bisect_left(ends, start + len(words) - unsure) + 1]
            if len(words) > unsure:
                yield at, read[:most]
            if ended or len(read) >= most:
                return

    @cached_property
    def _spelled(self) -> list[str]:
        """Each token's text. White space is left out, here and in `chat`, as tokenizers attach it to either side."""
        return bytes(self.spellings.tolist()).decode().split(" ")


@dataclass
class Generation:
    """What one call of `generate` keeps between its steps."""

    use_cache: bool
    paths: dict[Ids, int] = field(default_factory=dict)  # by the tokens that the router read
    caches: dict[tuple[int, Ids], Any] = field(default_factory=dict)  # by the path, and the tokens that are in it


class DiPaCoForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = DiPaCoConfig
    _no_split_modules = ["DiPaCoForCausalLM"]  # noqa: RUF012
    _supports_sdpa = _supports_flash_attn = True

    def __init__(self, config: DiPaCoConfig) -> None:
        attention = config._attn_implementation  # before a default replaces it, which the network may not have
        super().__init__(config)
        self.network = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config.network), attn_implementation=attention
        )
        self.experts = nn.ParameterDict({name: torch.zeros(size) for name, size in config.experts.items()})
        self.router = Router(config)
        # transformers has had both names.
        self._cache = "cache" if "cache" in inspect.signature(self.network.forward).parameters else "past_key_values"
        self.post_init()  # type: ignore[no-untyped-call]

    def paths_of(self, ids: Ids) -> list[int]:
        """Return, for each token of a text, the path that predicts the next. `config.path_names` has their names."""
        chosen = {at: self._choose(read) for at, read in self.router.readings(tuple(ids)).items()}
        path = self.config.default_path
        return [path := chosen.get(at, path) for at in range(len(ids))]

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        generation: Generation | None = None,
    ) -> Any:
        """Rows may be padded on either side. Positions count from each row's first token."""
        if use_cache:
            raise ValueError("A DiPaCo model's cache depends on its path, so only `generate` keeps one. Use that.")
        real = torch.ones_like(input_ids).bool() if attention_mask is None else attention_mask.bool()
        texts = [tuple(ids[kept].tolist()) for ids, kept in zip(input_ids, real, strict=True)]
        logits = self._next_logits(texts, generation) if generation else self._all_logits(texts, real)
        loss: Any = None if labels is None else self.network.loss_function(logits, labels, logits.shape[-1])
        output = CausalLMOutput(loss=loss, logits=logits)
        return output.to_tuple() if return_dict is False else output

    def generate(self, *arguments: Any, **options: Any) -> Any:
        default = (options.get("generation_config") or self.generation_config).use_cache
        generation = Generation(options.get("use_cache", default) is not False)
        return super().generate(*arguments, generation=generation, **options)

    def prepare_inputs_for_generation(
        self, input_ids: torch.Tensor, attention_mask: Any = None, generation: Any = None, **_: Any
    ) -> dict[str, Any]:
        """Pass on all the tokens at each step, as another path must read them anew."""
        return {"input_ids": input_ids, "attention_mask": attention_mask, "generation": generation}

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _all_logits(self, texts: list[Ids], real: torch.Tensor) -> Any:
        """Run each path once, on the windows in which it predicts any token."""
        paths, window = list(map(self.paths_of, texts)), self.config.max_position_embeddings
        logits = torch.zeros((*real.shape, self.config.vocab_size), dtype=self.dtype, device=self.device)
        for path in set(chain(*paths)):
            windows = [
                (row, start, served)
                for row, own in enumerate(paths)
                for start in range(0, len(own), window)
                if (served := [at for at, each in enumerate(own[start : start + window]) if each == path])
            ]
            inputs = [torch.tensor(texts[row][start : start + served[-1] + 1]) for row, start, served in windows]
            # Attention is causal, so padding on the right changes nothing before it.
            padded = nn.utils.rnn.pad_sequence(inputs, batch_first=True).to(self.device)
            found = self._run(self.config.paths[path], input_ids=padded, use_cache=False).logits.to(logits)
            for (row, start, served), each in zip(windows, found, strict=True):
                logits[row, real[row].nonzero()[start:, 0][served]] = each[served]
        return logits

    def _next_logits(self, texts: list[Ids], generation: Generation) -> Any:
        """Take one step of `generate`. Each row has its own cache, which starts anew if the row's path changes."""
        earlier, generation.caches, logits = generation.caches, {}, []
        for ids in texts:
            read = next(reversed(self.router.readings(ids).values()), ())
            if read not in generation.paths:
                generation.paths[read] = self._choose(read) if read else self.config.default_path
            path, positions = generation.paths[read], self.config.path_positions
            # Cached keys have their positions in them, so a full context jumps by half and doesn't slide.
            jump = positions + 1 - positions // 2
            seen = ids[jump * max(0, math.ceil((len(ids) - positions) / jump)) :]
            cache = earlier.pop((path, seen[:-1]), None)
            inputs = {"input_ids": torch.tensor([seen if cache is None else seen[-1:]], device=self.device)}
            inputs |= {} if cache is None else {self._cache: cache}
            output = self._run(self.config.paths[path], **inputs, use_cache=generation.use_cache, logits_to_keep=1)
            generation.caches[path, seen] = output.get(self._cache)
            logits.append(output.logits[:, -1:])
        return torch.cat(logits)

    @torch.no_grad()
    def _choose(self, ids: Ids) -> int:
        settings, tokens = self.config.router, torch.tensor(ids)
        width = settings["width"]
        if settings["features"] == "tokens":
            return int(self.router((torch.bincount(tokens % width, minlength=width) / len(ids)).sqrt()))
        if settings["features"] == "hash":
            hashed = hashlib.shake_128(f"route {settings['seed']}\0".encode() + struct.pack(f"<{len(ids)}I", *ids))
            return int(self.router(torch.tensor(struct.unpack(f"<{width}I", hashed.digest(4 * width))) / 2**32))
        layer = self.network.base_model if settings["features"] == "hidden" else self.network.get_input_embeddings()
        outputs: list[Any] = []
        with layer.register_forward_hook(lambda _, __, output: outputs.append(output)):
            self._run(settings["experts"], input_ids=tokens[None].to(self.device), use_cache=False)
        return int(self.router(outputs[0][0].float().view(len(ids), width).mean(0)))

    def _run(self, experts: list[str], **inputs: Any) -> Any:
        """Run the network with these experts in it. No weights are copied."""
        weights: dict[str, torch.Tensor] = {}
        for slot, expert in zip(self.config.slots, experts, strict=True):
            if expert in self.experts:
                parts = self.experts[expert].split([math.prod(shape) for _, shape in slot])
                weights |= {name: part.view(shape) for (name, shape), part in zip(slot, parts, strict=True)}
        if not self.config.adapter_scale:
            return torch.func.functional_call(self.network, weights, kwargs=inputs)
        with ExitStack() as hooks:
            for layer in {name.partition(".lora_")[0] for name in weights}:
                down, up = (weights[f"{layer}.lora_{each}.default.weight"] for each in "AB")
                adapter = partial(self._adapt, down, up)
                hooks.enter_context(self.network.get_submodule(layer).register_forward_hook(adapter))
            return self.network(**inputs)

    def _adapt(self, down: torch.Tensor, up: torch.Tensor, _: nn.Module, inputs: Any, output: torch.Tensor) -> Any:
        return output + self.config.adapter_scale * functional.linear(functional.linear(inputs[0], down), up)
