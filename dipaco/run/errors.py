"""The errors that users see, and how they and untrusted text are worded for a terminal."""

import re

# Controls but the newline; other line breaks; what overrides the direction of text; surrogates; invisible tags.
_STEERING = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u206f\ud800-\udfff\U000e0000-\U000e007f]")


class DipacoError(Exception):
    """An error that is shown as it is, without a traceback. Its text gives the cause and the remedy."""


class Invalid(DipacoError):
    """Bytes from a peer or from disk failed a check."""


class TooNew(Invalid):
    """The bytes come from a later version of dipaco-peer. They are not damaged, so nothing may discard them."""


class Missing(DipacoError):
    """A stored file is absent or damaged. Another peer may have it."""


UPGRADE = "Upgrade dipaco-peer"


def first_cause(error: BaseException) -> BaseException:
    """Return the first exception inside any exception groups."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def explain(error: BaseException) -> str:
    """Return a message with the cause and the remedy, for any error."""
    return hiding_tickets(_explained(error))


def hiding_tickets(text: str) -> str:
    """Remove ticket secrets from a message, which may quote an address and be pasted into a bug report."""
    return re.sub(r"/ticket/\w{16,}", "/ticket/...", text)


def _explained(error: BaseException) -> str:
    if isinstance(error, Missing):
        return f"{error}. Run `dipaco-peer pull` on the folder again, or restore the file from a copy."
    if isinstance(error, DipacoError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror}. Check the path, its permissions and the free space, then try again."
    return f"{type(error).__name__}: {error}. This is a bug; run again with --debug and report what it prints."


def plain(text: str, limit: int = 300) -> str:
    """Make a stranger's text safe for a terminal: one bounded line without control characters."""
    shown = "".join(character if character.isprintable() else "?" for character in text[:limit])
    return shown + "..." if len(text) > limit else shown


def safe_lines(text: str) -> str:
    """Replace the characters that could steer a screen. Strangers trained the model, so its text is untrusted."""
    return _STEERING.sub("?", text.replace("\t", "    "))
