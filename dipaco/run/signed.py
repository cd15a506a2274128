"""The envelope of everything that is signed.

    dipaco/VERSION KIND SIGNER SIGNATURE
    {the body, as one line of JSON}

The signature covers the version, kind, signer and the body's exact text. A `Signed` exists only once it has been
checked, and our own messages pass the same check as others'. Every version has this envelope, and all earlier ones
are read.
"""

import re
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dipaco.run.errors import UPGRADE, Invalid, TooNew
from dipaco.run.keys import Key, signed_by
from dipaco.run.schema import Message, hash_of

FORMAT_VERSION = 2
MAX_SIGNED_CHARACTERS = 2_000_000
_HEADER = re.compile(r"dipaco/([1-9][0-9]{0,5}) ([a-z]{1,20}) ([1-9A-HJ-NP-Za-km-z]{52}) ([0-9a-f]{128})\n")

Body = TypeVar("Body", bound=Message, covariant=True)


@dataclass(frozen=True)
class Signed(Generic[Body]):
    """A message whose signature has been checked. Its id is the hash of its text."""

    id: str
    signer: str = field(compare=False)
    body: Body = field(compare=False)
    text: str = field(compare=False, repr=False)

    @property
    def version(self) -> int:
        return int(self.text[: self.text.index(" ")].removeprefix("dipaco/"))


def sign(key: Key, body: Body) -> Signed[Body]:  # type: ignore[misc]
    kind, content = body.KIND, body.model_dump_json()
    signature = key.sign(_covered(FORMAT_VERSION, kind, key.id, content)).hex()
    return open_signed(type(body), f"dipaco/{FORMAT_VERSION} {kind} {key.id} {signature}\n{content}")


def open_signed(schema: type[Body], raw: str | bytes) -> Signed[Body]:
    """Check a message's envelope and signature, and parse its body. Raise `Invalid` if any is unsound."""
    kind = schema.KIND
    if len(raw) > MAX_SIGNED_CHARACTERS:
        raise Invalid(f"a {kind} of over {MAX_SIGNED_CHARACTERS:,} characters")
    try:
        text = raw.decode() if isinstance(raw, bytes) else raw
    except UnicodeDecodeError:
        raise Invalid(f"not a signed {kind}") from None
    header = _HEADER.match(text)
    if header is None or header[2] != kind:
        raise Invalid(f"not a signed {kind}")
    version, signer, content = int(header[1]), header[3], text[header.end() :]
    if "\n" in content:
        raise Invalid(f"a {kind} of more than two lines")
    is_signed = signed_by(signer, bytes.fromhex(header[4]), _covered(version, kind, signer, content))
    if version > FORMAT_VERSION:
        fault = TooNew if is_signed else Invalid  # the version itself may be what is damaged
        raise fault(f"a {kind} in format {version}, and this program reads up to {FORMAT_VERSION}. {UPGRADE}")
    if not is_signed:
        raise Invalid(f"a {kind} with a wrong signature")
    return Signed(hash_of(text), signer, schema.parse(content), text)


def reopen_signed(schema: type[Body], text: str) -> Signed[Body]:
    """Parse a message without checking it. Use it only on text that has never left this process's memory."""
    header, _, content = text.partition("\n")
    return Signed(hash_of(text), header.split()[2], schema.parse(content), text)


def kind_of(text: str) -> str | None:
    """Return the kind that a message claims to be, without checking anything."""
    return header[2] if (header := _HEADER.match(text)) else None


def _covered(version: int, kind: str, signer: str, content: str) -> bytes:
    """Return the bytes that the signature covers."""
    return f"dipaco/{version} {kind} {signer}\n{content}".encode()
