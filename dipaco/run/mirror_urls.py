"""What may name a mirror, which addresses a stranger's word may lead to, and where a mirror keeps a file."""

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Annotated
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator

from dipaco.run.errors import DipacoError, plain

MAX_MIRRORS = 8
MAX_URL_CHARACTERS = 256

# Every node must judge a signed URL alike, so this rests on no library's parser.
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"
_BUCKET = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
_URL = re.compile(rf"(?:https?://{_HOST}|s3://{_BUCKET})(?P<path>(?:/[A-Za-z0-9._~%+=,:@-]+)*)")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_GLOBAL_UNICAST, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Some Pythons call the first of these global. The second is Azure's service for its own machines.
_NOT_PUBLIC = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))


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
    return "its path has '..' or '::'" if _wanders(match["path"]) or "::" in match["path"] else None


def _checked(url: str) -> str:
    if problem := url_problem(url):
        raise ValueError(problem)
    return url


MirrorUrl = Annotated[str, AfterValidator(_checked)]


def read_mirror_urls(texts: Iterable[str], flag: str) -> tuple[str, ...]:
    """From a user."""
    urls = tuple(dict.fromkeys(text.rstrip("/") for text in texts))
    for url in urls:
        if problem := url_problem(url):
            raise DipacoError(
                f"{flag} can't use {without_secrets(url)!r}: {problem}. "
                "Give a URL such as https://example.org/my-run or s3://my-bucket/my-run."
            )
    return urls


def read_permissions(texts: Iterable[str]) -> tuple[str, ...]:
    """The words after --allow-mirror: URLs, and hosts with or without a port."""
    words = tuple(text.rstrip("/") for text in texts)
    for word in words:
        if "://" in word or not re.fullmatch(_HOST, word) or url_problem(f"http://{word}"):
            read_mirror_urls([word], "--allow-mirror")
    return words


def permits(permission: str, url: str) -> bool:
    """A URL stands for all that lies below it, and a host for all that it serves over HTTP(S)."""
    try:
        ours, theirs = urlsplit(permission if "://" in permission else f"//{permission}"), urlsplit(url)
        port = theirs.port or _DEFAULT_PORTS.get(theirs.scheme)
        if not ours.scheme:
            return theirs.scheme in _DEFAULT_PORTS and ours.hostname == theirs.hostname and ours.port in (None, port)
        origin = (ours.scheme, ours.hostname, ours.port or _DEFAULT_PORTS.get(ours.scheme))
    except ValueError:
        return False
    below = f"{unquote(theirs.path)}/".startswith(f"{unquote(ours.path)}/") and not _wanders(theirs.path)
    return below and origin == (theirs.scheme, theirs.hostname, port)


def is_public(address: str) -> bool:
    """Whether it is on the open internet. An IPv6 address that stands for an IPv4 one is judged as that."""
    try:
        ip = ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, IPv6Address):
        inner = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        return is_public(str(inner)) if inner else ip in _GLOBAL_UNICAST and ip.is_global
    return ip.is_global and not ip.is_multicast and not any(ip in each for each in _NOT_PUBLIC)


def is_on_our_network(address: str) -> bool:
    """With IPv6 the machines of a home have public addresses, which share their first 64 bits."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as probe:
        theirs = IPv6Address(address)
        probe.connect((address, 1))  # sends nothing, and picks the address that we would come from
        return not theirs.ipv4_mapped and IPv6Address(probe.getsockname()[0]).packed[:8] == theirs.packed[:8]
    return False


def is_plainly_private(url: str) -> bool:
    """As far as shows without looking a name up."""
    if url.startswith("s3://"):
        return False
    host = re.sub(r":[0-9]+$", "", url.split("/")[2]).strip("[]")
    with suppress(ValueError):
        return not is_public(str(ip_address(host)))
    return "." not in host or host.endswith((".local", ".internal", ".lan"))


def without_secrets(text: str) -> str:
    """For showing a URL that may have a password or a token, or words that quote one."""
    return plain(re.sub(r"\?\S+", "?...", re.sub(r"://[^/\s]*@", "://...@", text)))


def _wanders(path: str) -> bool:
    return not {".", ".."}.isdisjoint(re.split(r"[/\\;]", unquote(path)))


def overflow_name(name: str) -> str:
    """Not below the usual folder, which may have no room even for a subfolder."""
    folder, _, file = name.rpartition("/")
    return f"overflow/{folder}/{file[:2]}/{file}"


def usual_name(name: str) -> str:
    return re.sub(r"^overflow/(.+)/../([^/]+)$", r"\1/\2", name)
