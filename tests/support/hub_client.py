"""Runs code in a client of the local hub."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

from tests.support.source_files import sources_of


def confine(environment):
    """Ends the client's process before it can look up or reach anything but loopback."""

    def only_loopback(event, arguments):
        if event in ("socket.getaddrinfo", "socket.connect"):
            host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
            if host != "127.0.0.1":
                os._exit(1)

    os.environ.update(environment)
    sys.addaudithook(only_loopback)


def client_of(environment):
    """A fresh process, since the client keeps the endpoint that it saw when it was imported."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), confine, (environment,))


def rows_of(part, count=None):
    return list(islice(part.rows(), count))


def read(name, parts=slice(None), count=None):
    return [row for part in sources_of(name).parts[parts] for row in rows_of(part, count)]
