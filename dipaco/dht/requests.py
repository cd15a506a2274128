"""What one node may ask of another."""

from typing import Annotated, Literal

from pydantic import Field

from dipaco.run.certificates import CertificateText
from dipaco.run.messages import Head
from dipaco.run.policy import MAX_AMENDMENTS
from dipaco.run.schema import Advisory, Count, Hash, Name, PeerId, on_the_wire
from dipaco.run.store import Blob

MAX_REQUEST_BYTES = 2_500_000  # room for the largest partial merge, escaped
LEAST_MBIT, MOST_MBIT = 0.25, 1e6
SPAN_CHUNKS = 4


class _Request(Advisory):
    certificate: Annotated[CertificateText | None, on_the_wire("card")] = None  # the asker's, unless the run is open


class Hello(_Request):
    """Reply: a `Welcome`."""

    kind: Literal["hello"] = "hello"


class Welcome(Advisory):
    manifest: str


class GetTime(_Request):
    """Reply: a `Time`."""

    kind: Literal["time"] = "time"


class Time(Advisory):
    time_ms: Count


class GetLog(_Request):
    """Reply: a `LogPage` of the commits after the latest landmark that the holder shares."""

    kind: Literal["log"] = "log"
    module: Name
    landmarks: dict[int, Hash] = Field(max_length=64)


class LogPage(Advisory):
    commits: tuple[str, ...]
    more: bool


class GetBlob(_Request):
    """Reply: the hashes of all its chunks, then a frame for each chunk that was asked for."""

    kind: Literal["blob"] = "blob"
    blob: Blob
    first_chunk: Count
    chunks: int = Field(ge=0, le=SPAN_CHUNKS)
    mbit: float | None = Field(default=None, ge=LEAST_MBIT, le=MOST_MBIT)  # the asker wants it no faster


class PutOffer(_Request):
    """Reply: empty. The receiver fetches the payload itself."""

    kind: Literal["offer"] = "offer"
    input: str


class PutHead(_Request):
    """Reply: empty."""

    kind: Literal["head"] = "head"
    run: Hash
    module: Name
    head: Head
    revision: Count = 0


class GetAmendments(_Request):
    """Reply: a `PutAmendments`."""

    kind: Literal["amendments"] = "amendments"


class PutAmendments(_Request):
    """Reply: empty."""

    kind: Literal["amend"] = "amend"
    amendments: tuple[str, ...] = Field(max_length=MAX_AMENDMENTS)


class GetEvidence(_Request):
    """Reply: the `Evidence` against a key."""

    kind: Literal["evidence"] = "evidence"
    key: PeerId


Request = Hello | GetTime | GetLog | GetBlob | PutOffer | PutHead | GetAmendments | PutAmendments | GetEvidence


def with_certificate(request: Request, certificate: str | None) -> Request:
    return request.model_copy(update={"certificate": certificate}) if certificate else request
