"""Checks mirrors' URLs and the user's permissions for them, and names the files on a mirror."""

import re
from collections.abc import Iterable
from typing import Annotated
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator

from dipaco.run.errors import DipacoError, plain
from dipaco.run.hosts import looks_public

MAX_MIRRORS = 8
MAX_URL_CHARACTERS = 256

# Every node must judge a signed URL alike, so this rests on no library's parser.
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"
_BUCKET = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
_URL = re.compile(rf"(?:https?://{_HOST}|s3://{_BUCKET})(?P<path>(?:/[A-Za-z0-9._~%+=,:@-]+)*)")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def url_problem(url: str) -> str | None:
    if len(url) > MAX_URL_CHARACTERS:
        return f"it is longer than {MAX_URL_CHARACTERS} characters"
    if not url.startswith(("http://", "https://", "s3://")):
        return "it doesn't start with http://, https:// or s3://"
    if "@" in url.split("/")[2] or "?" in url or "#" in url:
        return "it has a user, a password or a query, which a mirror's URL may not"
    match = _URL.fullmatch(url)
    if not match or not 0 < int(match["port"] or 1) < 2**16:
        return "its host, port, bucket or path is malformed"
    return "its path has '..' or '::'" if _has_dot_segments(match["path"]) or "::" in match["path"] else None


def _checked(url: str) -> str:
    if problem := url_problem(url):
        raise ValueError(problem)
    return url


MirrorUrl = Annotated[str, AfterValidator(_checked)]


def read_mirror_urls(texts: Iterable[str], flag: str) -> tuple[str, ...]:
    """Check the URLs that the user gave with `flag`, and drop repeats."""
    urls = tuple(dict.fromkeys(text.rstrip("/") for text in texts))
    for url in urls:
        if problem := url_problem(url):
            raise DipacoError(
                f"{flag} can't use {without_secrets(url)!r}: {problem}. "
                "Give a URL such as https://example.org/my-run or s3://my-bucket/my-run."
            )
    return urls


def read_permissions(texts: Iterable[str]) -> tuple[str, ...]:
    """Check the words after --allow-mirror: URLs, and hosts with or without a port."""
    words = tuple(text.rstrip("/") for text in texts)
    for word in words:
        if "://" in word or not re.fullmatch(_HOST, word) or url_problem(f"http://{word}"):
            read_mirror_urls([word], "--allow-mirror")
    return words


def permits(permission: str, url: str) -> bool:
    """Return whether a permission covers a URL. A URL covers all below it, and a host all its HTTP(S) URLs."""
    try:
        ours, theirs = urlsplit(permission if "://" in permission else f"//{permission}"), urlsplit(url)
        port = theirs.port or _DEFAULT_PORTS.get(theirs.scheme)
        if not ours.scheme:
            return theirs.scheme in _DEFAULT_PORTS and ours.hostname == theirs.hostname and ours.port in (None, port)
        origin = (ours.scheme, ours.hostname, ours.port or _DEFAULT_PORTS.get(ours.scheme))
    except ValueError:
        return False
    below = f"{unquote(theirs.path)}/".startswith(f"{unquote(ours.path)}/") and not _has_dot_segments(theirs.path)
    return below and origin == (theirs.scheme, theirs.hostname, port)


def is_plainly_private(url: str) -> bool:
    """Return whether the URL's host is private, as far as shows without a DNS lookup."""
    if url.startswith("s3://"):
        return False
    host = re.sub(r":[0-9]+$", "", url.split("/")[2]).strip("[]")
    return not looks_public(host)


def without_secrets(text: str) -> str:
    """Return the text with the password and query of any URL in it hidden."""
    return plain(re.sub(r"\?\S+", "?...", re.sub(r"://[^/\s]*@", "://...@", text)))


def _has_dot_segments(path: str) -> bool:
    return not {".", ".."}.isdisjoint(re.split(r"[/\\;]", unquote(path)))


def overflow_name(name: str) -> str:
    """Return where a file goes once its usual folder is too full even for a subfolder."""
    folder, _, file = name.rpartition("/")
    return f"overflow/{folder}/{file[:2]}/{file}"


def usual_name(name: str) -> str:
    return re.sub(r"^overflow/(.+)/../([^/]+)$", r"\1/\2", name)
