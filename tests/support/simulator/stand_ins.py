"""The few things that nodes reach for directly, replaced while a simulation runs."""

import gc
import hashlib
import logging
import math
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from dipaco.averaging.codec import Payload
from dipaco.peer import supervisor
from dipaco.peer.node import Node
from dipaco.run import base_cache, files, messages, signed
from dipaco.run.keys import Key
from dipaco.storage import base_download, logs
from tests.support.simulator.disk import FakePath

REMEMBERED_PAYLOAD_BYTES = 20_000


def _signature(signer, message):
    """Ed25519 would take a third of the time. This still fails for another signer or an altered message."""
    return hashlib.blake2b(signer.encode() + message).digest()


def _remembering_payloads():
    """Return the changes that have a small payload decoded once, however many nodes read it."""
    true_read, true_norm = Payload.read, Payload.norm

    @lru_cache(maxsize=512)
    def decoded(content, count, codec, start, stop):
        return true_read(Payload(content, count, codec), slice(start, stop))

    @lru_cache(maxsize=512)
    def measured(content, count, codec):
        return true_norm(Payload(content, count, codec))

    def key_of(payload):
        is_small = len(payload.content) <= REMEMBERED_PAYLOAD_BYTES
        return is_small and (bytes(payload), payload._count, payload._codec)

    def read(payload, piece):
        key = key_of(payload)
        return decoded(*key, piece.start, piece.stop).copy() if key else true_read(payload, piece)

    def norm(payload):
        key = key_of(payload)
        return measured(*key) if key else true_norm(payload)

    return (Payload, "read", read), (Payload, "norm", norm)


def _noting(fetch, asked_for):
    def noting(blob, *sources):
        asked_for.add(blob.id)
        return fetch(blob, *sources)

    return noting


class _Output(logging.Handler):
    def __init__(self, scheduler):
        super().__init__()
        self._scheduler = scheduler

    def handle(self, record):
        process = self._scheduler.running and self._scheduler.running.owner
        if process and process.alive:
            process.world.note(process.machine, record.getMessage(), getattr(record, "event", None))


@contextmanager
def standing_in(scheduler):
    def new_node(*arguments):
        process = scheduler.running.owner
        node = process.node = Node(*arguments)
        node.fetcher.fetch = _noting(node.fetcher.fetch, process.asked_for)
        if cheat := process.machine.cheat:
            cheat.corrupt_node(node)
        return node

    def cache_folder(program):
        return scheduler.running.owner.mount.root / "cache"

    def sample(*arguments):
        return scheduler.running.owner.host.random.sample(*arguments)

    names, logger = count(), logging.getLogger("dipaco")
    changes = [
        (files, "sync", FakePath.sync),
        (files, "secrets", SimpleNamespace(token_hex=lambda _: str(next(names)))),
        (logs, "shutil", SimpleNamespace(rmtree=FakePath.remove_tree)),
        (logs, "time", SimpleNamespace(time_ns=lambda: next(names))),
        (base_cache, "platformdirs", SimpleNamespace(user_cache_path=cache_folder)),
        (base_cache, "os", SimpleNamespace(environ={}, R_OK=None, access=lambda file, _: file.is_file())),
        (base_cache, "shutil", SimpleNamespace(disk_usage=lambda folder: SimpleNamespace(free=math.inf))),
        (base_cache, "holding", lambda *lock: nullcontext(True)),  # a machine runs one process
        (base_download, "random", SimpleNamespace(sample=sample)),
        (Key, "sign", lambda key, message: _signature(key.id, message)),
        (signed, "signed_by", lambda signer, signature, message: signature == _signature(signer, message)),
        # All nodes share one process here, so what one has parsed the others needn't.
        (messages, "open_signed", lru_cache(maxsize=8192)(signed.open_signed)),
        (messages, "_open_commit", lru_cache(maxsize=256)(messages._open_commit.__wrapped__)),
        *_remembering_payloads(),
        (supervisor, "Node", new_node),
        (logger, "handlers", [_Output(scheduler)]),
        (logger, "propagate", False),
        (logging, "_srcfile", None),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(200_000, 50, 1000)
        stack.callback(messages.open_input.cache_clear)
        yield
