"""Imports hivemind and undoes what that does to logging and to torch. The rest of `dht` imports it from here."""

import logging
import os

os.environ.setdefault(
    "HIVEMIND_MEMORY_SHARING_STRATEGY", "file_descriptor" if os.uname().sysname == "Linux" else "file_system"
)

from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.dht.validation import DHTRecord, RecordValidatorBase
from hivemind.p2p import P2P, P2PDaemonError, PeerID
from hivemind.proto.dht_pb2 import PingRequest
from hivemind.utils.logging import use_hivemind_log_handler
from hivemind.utils.multiaddr import Multiaddr

__all__ = [
    "DHTID",
    "P2P",
    "DHTNode",
    "DHTRecord",
    "Multiaddr",
    "P2PDaemonError",
    "PeerID",
    "PingRequest",
    "RecordValidatorBase",
]

logging.addLevelName(logging.WARNING, "WARNING")
use_hivemind_log_handler("nowhere")
logging.getLogger("hivemind").addHandler(logging.NullHandler())
