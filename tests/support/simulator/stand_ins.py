"""The few things that nodes reach for directly, replaced while a simulation runs."""

import gc
import hashlib
import logging
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from dipaco.peer import supervisor
from dipaco.peer.node import Node
from dipaco.run import files, messages, signed
from dipaco.run.keys import Key
from dipaco.storage import logs
from tests.support.simulator.disk import FakePath


def _signature(signer, message):
    """Ed25519 would take a third of the time. This still fails for another signer or an altered message."""
    return hashlib.blake2b(signer.encode() + message).digest()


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

    names, logger = count(), logging.getLogger("dipaco")
    changes = [
        (files, "sync", FakePath.sync),
        (files, "secrets", SimpleNamespace(token_hex=lambda _: str(next(names)))),
        (logs, "shutil", SimpleNamespace(rmtree=FakePath.remove_tree)),
        (logs, "time", SimpleNamespace(time_ns=lambda: next(names))),
        (Key, "sign", lambda key, message: _signature(key.id, message)),
        (signed, "signed_by", lambda signer, signature, message: signature == _signature(signer, message)),
        # All nodes share one process here, so what one has parsed the others needn't.
        (messages, "open_signed", lru_cache(maxsize=8192)(signed.open_signed)),
        (messages, "_open_commit", lru_cache(maxsize=256)(messages._open_commit.__wrapped__)),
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
