"""A Hugging Face encoder as plain data, which travels in the router's file.

Only `Encoder.named` touches the hub or a folder, and only for the organiser. Everyone else rebuilds the encoder from
a few bounded numbers, a tokenizer and weights.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tokenizers
import torch
import transformers
from numpy.typing import NDArray
from pydantic import Field

from dipaco.run.errors import DipacoError, Invalid, plain
from dipaco.run.pretrained import TOKENIZER, ModelFiles, explaining, local_path
from dipaco.run.schema import Schema

MAX_PARAMETERS = 60_000_000  # at two bytes each
MAX_TOKENS = 128
BATCH_TEXTS = 64
_TRIAL = "A copy of the encoder must give what the encoder gives."
_CHOICES = (
    f"Give router.encoder a BERT or RoBERTa of at most {MAX_PARAMETERS:,} parameters, in safetensors: a folder, or a "
    "name on the hub such as sentence-transformers/all-MiniLM-L6-v2."
)


class EncoderShape(Schema):
    """The sizes of a BERT or RoBERTa model, under the names that `transformers` uses."""

    model_type: Literal["bert", "roberta"]
    vocab_size: int = Field(ge=1, le=1_000_000)
    hidden_size: int = Field(ge=1, le=2048)
    num_hidden_layers: int = Field(ge=1, le=48)
    num_attention_heads: int = Field(ge=1, le=64)
    intermediate_size: int = Field(ge=1, le=8192)
    hidden_act: Literal["gelu", "gelu_new", "relu", "silu"]
    max_position_embeddings: int = Field(ge=32, le=65_536)
    type_vocab_size: int = Field(ge=1, le=64)
    layer_norm_eps: float = Field(gt=0, le=1)
    pad_token_id: int = Field(ge=0, le=15)

    def network(self) -> Any:
        """Build the model with random weights, leaving torch's random state as it was."""
        config = transformers.AutoConfig.for_model(**self.model_dump())
        with torch.random.fork_rng(devices=[]):
            return transformers.AutoModel.from_config(config, add_pooling_layer=False).eval()

    def parameters(self) -> dict[str, tuple[int, ...]]:
        """Return each parameter's shape, without allocating it."""
        with torch.device("meta"):
            return {name: tuple(each.shape) for name, each in self.network().named_parameters()}


@dataclass(frozen=True, eq=False)
class Encoder:
    shape: EncoderShape
    tokenizer: str
    weights: Mapping[str, NDArray[np.float16]]

    @classmethod
    def named(cls, name: str) -> "Encoder":
        """Load an encoder from a folder or the hub."""
        path = local_path(name)
        if not path.is_dir() and (path.exists() or name.startswith(("/", ".", "~"))):
            raise DipacoError(f"The encoder {plain(name, 1000)} is not a folder. {_CHOICES}")
        with explaining("encoder", name, _CHOICES), _quietly():
            try:
                return cls._copy_of(ModelFiles.fetch(name, TOKENIZER))
            except Invalid as error:  # to the organiser it is a bad choice, and needs that remedy
                raise ValueError(error) from None

    @classmethod
    def _copy_of(cls, files: ModelFiles) -> "Encoder":
        """Convert a model to plain data, and check that the copy gives the same embedding."""
        source = files.folder
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.model_type not in ("bert", "roberta"):
            raise ValueError(f"it is a {config.model_type}")
        shape = EncoderShape.parse(
            EncoderShape.model_construct(**{key: getattr(config, key) for key in EncoderShape.model_fields}).encode()
        )
        wanted = shape.parameters()
        if (size := sum(int(np.prod(each)) for each in wanted.values())) > MAX_PARAMETERS:
            raise ValueError(f"it has {size:,} parameters")
        files.weights()
        network, report = transformers.AutoModel.from_pretrained(
            source,
            use_kernels=False,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
        )
        if absent := sorted(wanted.keys() & set(report["missing_keys"])):
            raise ValueError(f"it lacks {absent[0]}")
        weights = {key: network.get_parameter(key).detach().half().numpy() for key in wanted}
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False).backend_tokenizer
        copy = cls.from_arrays(cls(shape, tokenizer.to_str(), weights).arrays())
        if not (copy._embed(network, copy._reader(), [_TRIAL]) * copy.on(network.device)([_TRIAL])).sum() > 0.999:
            raise ValueError("it has settings or weights that a copy can't keep")
        return copy

    def arrays(self) -> dict[str, NDArray[Any]]:
        texts = {"shape": self.shape.encode(), "tokenizer": self.tokenizer.encode()}
        return {**self.weights, **{name: np.frombuffer(text, np.uint8) for name, text in texts.items()}}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Encoder":
        """Rebuild and check an encoder from untrusted arrays. Nothing is allocated until its shape matches them.

        Nothing is allocated until its size is known to be theirs.
        """
        weights = dict(arrays)
        try:
            shape = EncoderShape.parse(weights.pop("shape").tobytes())
            encoder = cls(shape, weights.pop("tokenizer").tobytes().decode(), weights)
            fits = {name: each.shape for name, each in weights.items()} == shape.parameters()
            reader = encoder._reader()
            fits = fits and max([*reader.get_vocab().values(), *reader.encode(_TRIAL).ids]) < shape.vocab_size
        except Exception as error:  # `tokenizers` raises the bare class
            raise Invalid(f"the encoder is malformed: {plain(str(error), 100)}") from None
        if not fits or not all(each.dtype == np.float16 and np.isfinite(each).all() for each in weights.values()):
            raise Invalid("the encoder's weights or tokenizer don't fit its shape")
        return encoder

    def on(self, device: torch.device) -> Callable[[Sequence[str]], NDArray[np.float32]]:
        """Load the encoder on a device, and return a function from texts to normalised mean hidden states."""
        network, reader = self.shape.network(), self._reader()
        network.load_state_dict({name: torch.tensor(each) for name, each in self.weights.items()})
        network.to(device)
        return lambda texts: self._embed(network, reader, texts)

    def _reader(self) -> tokenizers.Tokenizer:
        reader, padding = tokenizers.Tokenizer.from_str(self.tokenizer), self.shape.pad_token_id
        reader.enable_padding(pad_id=padding)
        # RoBERTa's positions start after the padding token's.
        reader.enable_truncation(min(MAX_TOKENS, self.shape.max_position_embeddings - padding - 1))
        if isinstance(reader.model, tokenizers.models.BPE):
            reader.model.dropout = None
        return reader

    @torch.inference_mode()
    def _embed(self, network: Any, reader: tokenizers.Tokenizer, texts: Sequence[str]) -> NDArray[np.float32]:
        features = np.zeros((len(texts), self.shape.hidden_size), np.float32)
        for start in range(0, len(texts), BATCH_TEXTS):
            batch = reader.encode_batch(texts[start : start + BATCH_TEXTS])
            ids, mask = torch.tensor([(each.ids, each.attention_mask) for each in batch]).to(network.device).unbind(1)
            if ids.numel():
                sums = (network(input_ids=ids, attention_mask=mask).last_hidden_state * mask[..., None]).sum(1)
                features[start : start + len(batch)] = torch.nn.functional.normalize(sums).cpu().numpy()
        return features


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence `transformers`, which reports every head that we leave out, and draws a progress bar of its own."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
