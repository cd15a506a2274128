"""Heartbeats on the DHT: one key for the run, with a subkey for each node."""

import time
from functools import lru_cache

from dipaco.dht.imports import DHTID, DHTRecord, MSGPackSerializer, RecordValidatorBase
from dipaco.run.errors import Invalid
from dipaco.run.messages import Heartbeat
from dipaco.run.signed import FORMAT_VERSION, Signed, open_signed

MAX_RECORD_BYTES = 512_000
MAX_LIFETIME_SECONDS = 600


def heartbeats_key(run: str) -> str:
    return f"dipaco/{FORMAT_VERSION}/{run}/heartbeats"


@lru_cache(maxsize=256)  # every replica sends the same records
def open_heartbeat(text: str) -> Signed[Heartbeat]:
    return open_signed(Heartbeat, text)


class HeartbeatValidator(RecordValidatorBase):  # type: ignore[misc]
    """Every node runs this on what it is asked to store and on what it reads."""

    def validate(self, record: DHTRecord) -> bool:
        if len(record.value) > MAX_RECORD_BYTES:
            return False
        try:
            text = MSGPackSerializer.loads(record.value)
        except Exception:  # hivemind's decoder raises many kinds
            return False
        try:
            heartbeat = open_heartbeat(text) if isinstance(text, str) else None
        except Invalid:
            return False
        return bool(
            heartbeat
            and record.key == DHTID.generate(source=heartbeats_key(heartbeat.body.run)).to_bytes()
            and record.subkey == MSGPackSerializer.dumps(heartbeat.signer)
            and record.expiration_time == heartbeat.body.expires_ms / 1000
            and record.expiration_time <= time.time() + MAX_LIFETIME_SECONDS
        )
