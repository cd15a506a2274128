"""What one node may ask of another."""

from typing import Literal

from pydantic import Field

from dipaco.run.messages import Head
from dipaco.run.schema import Count, Hash, Name, Schema
from dipaco.run.store import Blob

MAX_REQUEST_BYTES = 2_500_000  # room for the largest partial merge, escaped
SPAN_CHUNKS = 4


class Hello(Schema):
    """Reply: a `Welcome`."""

    kind: Literal["hello"] = "hello"


class Welcome(Schema):
    manifest: str


class GetTime(Schema):
    """Reply: a `Time`."""

    kind: Literal["time"] = "time"


class Time(Schema):
    time_ms: Count


class GetLog(Schema):
    """Reply: a `LogPage` of the commits after the latest landmark that the holder shares."""

    kind: Literal["log"] = "log"
    module: Name
    landmarks: dict[int, Hash] = Field(max_length=64)


class LogPage(Schema):
    commits: tuple[str, ...]
    more: bool


class GetBlob(Schema):
    """Reply: the hashes of all its chunks, then a frame for each chunk that was asked for."""

    kind: Literal["blob"] = "blob"
    blob: Blob
    first_chunk: Count
    chunks: int = Field(ge=0, le=SPAN_CHUNKS)


class PutOffer(Schema):
    """Reply: empty. The receiver fetches the payload itself."""

    kind: Literal["offer"] = "offer"
    input: str


class PutHead(Schema):
    """Reply: empty."""

    kind: Literal["head"] = "head"
    run: Hash
    module: Name
    head: Head


Request = Hello | GetTime | GetLog | GetBlob | PutOffer | PutHead
