"""Ed25519 keys. One key is both a peer's libp2p identity and what it signs with."""

import logging
import os
from pathlib import Path

import base58
import platformdirs
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from dipaco.run.errors import DipacoError
from dipaco.run.files import write_once

logger = logging.getLogger(__name__)
# libp2p's encodings: a protobuf of (type Ed25519, bytes), and for ids an identity multihash around it.
_FILE_PREFIX = bytes.fromhex("08011240")
_ID_PREFIX = bytes.fromhex("002408011220")
SECRET_BYTES = 32


class Key:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._private = Ed25519PrivateKey.from_private_bytes(secret)
        public = self._private.public_key().public_bytes_raw()
        self._file_content = _FILE_PREFIX + secret + public
        self.id = base58.b58encode(_ID_PREFIX + public).decode()

    @classmethod
    def generate(cls) -> "Key":
        return cls(os.urandom(SECRET_BYTES))

    @classmethod
    def load(cls, path: Path) -> "Key":
        with path.open("rb") as file:
            content = file.read(4 * SECRET_BYTES)
        secret = content.removeprefix(_FILE_PREFIX)[:SECRET_BYTES]
        if len(secret) == SECRET_BYTES and (key := cls(secret))._file_content == content:
            _make_private(path)
            return key
        raise DipacoError(f"{path} is not an Ed25519 identity. Restore your copy, or move it away to get a new one.")

    @classmethod
    def load_or_create(cls, path: Path) -> "Key":
        if not path.exists():
            cls.generate().save(path)
        return cls.load(path)

    def save(self, path: Path) -> None:
        write_once(path, self._file_content, mode=0o600)

    def sign(self, message: bytes) -> bytes:
        return self._private.sign(message)


def signed_by(peer: str, signature: bytes, message: bytes) -> bool:
    """Return whether the key in a peer id made this signature."""
    try:
        decoded = base58.b58decode(peer)
        Ed25519PublicKey.from_public_bytes(decoded[len(_ID_PREFIX) :]).verify(signature, message)
    except (ValueError, InvalidSignature):
        return False
    return decoded.startswith(_ID_PREFIX)


def is_key_id(text: str) -> bool:
    try:
        decoded = base58.b58decode(text)
    except ValueError:
        return False
    return decoded.startswith(_ID_PREFIX) and len(decoded) == len(_ID_PREFIX) + SECRET_BYTES and text == text.strip()


def short(peer: str) -> str:
    """Abbreviate an id to its end, since all ids start alike."""
    return peer[-8:]


def organiser_key_path(successor: str | None = None) -> Path:
    """Return the path of the key that signs all of a user's runs, or of one that has replaced it in a run."""
    name = f"organiser-{short(successor)}.key" if successor else "organiser.key"
    return platformdirs.user_config_path("dipaco") / name


def find_organiser_key(organiser: str) -> Key | None:
    """Return the organiser's key with this id, if this user has it."""
    keys = (Key.load(path) for path in (organiser_key_path(organiser), organiser_key_path()) if path.exists())
    return next((key for key in keys if key.id == organiser), None)


def _make_private(path: Path) -> None:
    """Restrict a key's file to its owner. A copy from a backup or a memory stick often loses its permissions."""
    if path.stat().st_mode & 0o077:
        try:
            path.chmod(0o600)
            logger.warning("Other users of this machine could read the key in %s. It is now private.", path)
        except OSError:
            logger.warning("Other users of this machine can read the key in %s. Move it to your own disk.", path)
