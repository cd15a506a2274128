"""Ed25519 keys. One key is both a peer's libp2p identity and what it signs with."""

import os
from contextlib import suppress
from pathlib import Path

import base58
import platformdirs
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from dipaco.run.errors import DipacoError
from dipaco.run.files import UNFINISHED

# libp2p's encodings: a protobuf of (type Ed25519, bytes), and for ids an identity multihash around it.
_FILE_PREFIX = bytes.fromhex("08011240")
_ID_PREFIX = bytes.fromhex("002408011220")
_KEY_BYTES = 32


class Key:
    def __init__(self, secret: bytes) -> None:
        self._private = Ed25519PrivateKey.from_private_bytes(secret)
        public = self._private.public_key().public_bytes_raw()
        self._file_content = _FILE_PREFIX + secret + public
        self.id = base58.b58encode(_ID_PREFIX + public).decode()

    @classmethod
    def generate(cls) -> "Key":
        return cls(os.urandom(_KEY_BYTES))

    @classmethod
    def load(cls, path: Path) -> "Key":
        content = path.read_bytes()
        secret = content.removeprefix(_FILE_PREFIX)[:_KEY_BYTES]
        if len(secret) == _KEY_BYTES and (key := cls(secret))._file_content == content:
            return key
        raise DipacoError(f"{path} is not an Ed25519 identity. Restore your copy, or move it away to get a new one.")

    @classmethod
    def load_or_create(cls, path: Path) -> "Key":
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = path.with_name(f"{path.name}.{os.getpid()}{UNFINISHED}")
            with open(scratch, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(cls.generate()._file_content)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileExistsError):  # a link never replaces the key that another process just made
                path.hardlink_to(scratch)
            scratch.unlink()
        return cls.load(path)

    def sign(self, message: bytes) -> bytes:
        return self._private.sign(message)


def signed_by(peer: str, signature: bytes, message: bytes) -> bool:
    try:
        decoded = base58.b58decode(peer)
        Ed25519PublicKey.from_public_bytes(decoded[len(_ID_PREFIX) :]).verify(signature, message)
    except (ValueError, InvalidSignature):
        return False
    return decoded.startswith(_ID_PREFIX)


def short(peer: str) -> str:
    """Ids all start alike, so people tell them apart by their ends."""
    return peer[-8:]


def organiser_key_path() -> Path:
    return platformdirs.user_config_path("dipaco") / "organiser.key"
