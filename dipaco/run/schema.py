"""The base of every stored and sent structure: frozen and strictly typed.

A later version may add fields and choices. A reader that meets one asks for an upgrade, unless the structure is
`Advisory`. So a new field that is left out at its default (`exclude_if`) stops only the runs that use it.
"""

import hashlib
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dipaco.run.errors import UPGRADE, Invalid, TooNew, plain

Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{0,39}$")]  # becomes a folder's name
PeerId = Annotated[str, Field(pattern=r"^[1-9A-HJ-NP-Za-km-z]{52}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[int, Field(ge=1, lt=2**63)]
_UNKNOWN = ("extra_forbidden", "literal_error", "union_tag_invalid")  # pydantic's names for a new field or choice


def on_the_wire(name: str) -> Any:
    """Give a field a stored and sent name that differs from its name in the code."""
    return Field(validation_alias=name, serialization_alias=name)


class Schema(BaseModel):
    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """Parse untrusted JSON. Raise `TooNew` for an unknown field or choice, and `Invalid` for any other fault."""
        try:
            return cls.model_validate_json(text, by_name=False)
        except ValidationError as error:
            first = min(error.errors(), key=lambda each: each["type"] not in _UNKNOWN)
            name, where = cls.__name__.lower().strip("_"), plain(".".join(map(str, first["loc"])), 100)
            if first["type"] in _UNKNOWN:
                raise TooNew(f"a {name} of a later version, by its {where}. {UPGRADE}") from None
            raise Invalid(plain(f"malformed {name} ({where}: {first['msg']})")) from None

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class Advisory(Schema):
    """A structure on which no log or digest rests, so a reader skips the fields that it doesn't know."""

    model_config = ConfigDict(extra="ignore")


class Message(Schema):
    """The body of something signed."""

    KIND: ClassVar[str]  # its name in the envelope, which stays when a class is renamed


def hash_of(*parts: object) -> str:
    """Return a hash that every peer computes alike, for ids and for orders that nobody can choose."""
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()
