"""The ways in which a mirror fails."""

from http import HTTPStatus

from dipaco.run.store import Blob

NO_MIRROR_WORKS = "No mirror works here."  # wire format: it starts a notice in a node's heartbeat


def says_no_mirror_works(notice: str) -> bool:
    """Read a peer's notice. Heartbeats have no field for this, so it is the one decision that rests on wording."""
    return notice.startswith(NO_MIRROR_WORKS)


class MirrorFailed(Exception):
    """A mirror didn't give a file.

    `reason` is in our own words, fit for a heartbeat. `detail` may tell of our network, so it stays on this machine.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason = reason


class TooSlow(MirrorFailed):
    pass


class WrongFile(MirrorFailed):
    def __init__(self, blob: Blob) -> None:
        super().__init__(f"its copy of file {blob.id[:12]} is not the run's")


class NotAllowed(MirrorFailed):
    def __init__(self, origin: str) -> None:
        super().__init__("it leads to a private address")
        self.origin = origin


class MirrorRefusal(MirrorFailed):
    def __init__(self, status: int, blob: Blob, region: str | None) -> None:
        deed = "lacks" if status == HTTPStatus.NOT_FOUND else "won't give"
        super().__init__(f"it {deed} file {blob.id[:12]} (HTTP {status})")
        self.status = status
        self.region = region  # where S3 says that the bucket is
