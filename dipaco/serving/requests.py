"""The bodies of completion requests. A parameter is either obeyed or refused."""

import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from dipaco.data.conversation import Conversation, Turn
from dipaco.model.sampling import Sampling
from dipaco.run.errors import plain
from dipaco.serving.errors import ApiError

MAX_MESSAGES = 1000
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)
    # Parameters that we lack, with the values that ask for nothing more than we do. Clients send these unasked.
    NEUTRAL: ClassVar[dict[str, list[object]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, given: Any) -> Any:
        def is_default(name: str, value: object) -> bool:
            return any(type(value) is type(each) and value == each for each in [None, *cls.NEUTRAL.get(name, ())])

        return {k: v for k, v in given.items() if not is_default(k, v)} if isinstance(given, dict) else given


class _StreamOptions(_Object):
    NEUTRAL: ClassVar = {"include_obfuscation": [False]}
    include_usage: bool = False


class _Message(_Object):
    NEUTRAL: ClassVar = {"tool_calls": [[]], "annotations": [[]]}
    role: Literal["system", "developer", "user", "assistant"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            is_text = isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == "text"
            if not is_text or not isinstance(part["text"], str):
                raise ValueError('the model reads only parts such as {"type": "text", "text": "..."}')
        return "\n".join(part["text"] for part in content)

    @property
    def turn(self) -> Turn:
        return {"role": "system" if self.role == "developer" else self.role, "content": self.content}


class Asked(_Object):
    """What both kinds of request have. `top_k` and `repetition_penalty` are not OpenAI's."""

    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=0)
    repetition_penalty: float = Field(1, ge=1, le=1000)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    seed: int = Field(default_factory=lambda: secrets.randbits(63), ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]] = Field([], max_length=MAX_STOPS)
    stream: bool = False
    stream_options: _StreamOptions | None = None
    user: str = ""  # for the log

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.", "invalid_json") from None
        try:
            asked = cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error) from None
        if asked.stream_options and not asked.stream:
            raise ApiError(400, "`stream_options` needs `stream` to be true.", "invalid_value", "stream_options")
        return asked

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def sampling(self) -> Sampling:
        top_k, top_p = (self.top_k, self.top_p) if self.top_p else (1, 1)
        penalties = self.presence_penalty, self.frequency_penalty
        return Sampling(self.temperature, top_k, top_p, self.repetition_penalty, self.seed % 2**64, *penalties)


class TextRequest(Asked):
    NEUTRAL: ClassVar = {"n": [1], "best_of": [1], "echo": [False], "logit_bias": [{}], "suffix": [""]}
    prompt: str

    @field_validator("prompt", mode="before")
    @classmethod
    def _single(cls, prompt: Any) -> Any:
        return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt


class ChatRequest(Asked):
    NEUTRAL: ClassVar = {
        "n": [1],
        "logit_bias": [{}],
        "logprobs": [False],
        "store": [False],
        "tools": [[]],
        "tool_choice": ["none"],
        "modalities": [["text"]],
        "response_format": [{"type": "text"}],
    }
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise ValueError("give `max_tokens` or `max_completion_tokens`, not both")
        return self

    @property
    def prompt(self) -> Conversation:
        return Conversation([each.turn for each in self.messages])


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{each}]" if isinstance(each, int) else f".{each}" for each in first["loc"])
    if not (name := plain("".join(steps).removeprefix("."), 100)) and first["type"] == "model_type":
        return ApiError(400, "The body must be a JSON object.", "invalid_json")
    if first["type"] == "extra_forbidden":
        return ApiError(400, f"This server doesn't support `{name}`. Leave it out.", "unsupported_parameter", name)
    if first["type"] == "missing":
        return ApiError(400, f"`{name}` is missing.", "missing_required_parameter", name)
    cause = "it must be an object" if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
    return ApiError(400, f"Invalid {f'`{name}`' if name else 'request'}: {cause}.", "invalid_value", name or None)
