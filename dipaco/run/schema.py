"""The base of every stored and sent structure: frozen, strictly typed, without unknown fields."""

import hashlib
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dipaco.run.errors import Invalid, plain

Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{0,39}$")]  # becomes a folder's name
PeerId = Annotated[str, Field(pattern=r"^[1-9A-HJ-NP-Za-km-z]{52}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[int, Field(ge=1, lt=2**63)]


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise Invalid(plain(f"malformed {cls.__name__.lower()} ({where}: {first['msg']})")) from None

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


def hash_of(*parts: object) -> str:
    """A hash that every peer computes alike, for ids and for orders that nobody chooses."""
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()
