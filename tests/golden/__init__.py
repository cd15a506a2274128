"""Folders that released versions wrote. `make.py` says how; they are never made again."""

import json
import tarfile
from pathlib import Path

from dipaco.run.keys import Key

ORGANISER = Key(bytes(range(32)))
HERE = Path(__file__).parent


def unpack(version, into):
    """Returns what that release itself reported of each folder."""
    with tarfile.open(HERE / f"format-{version}.tar.xz") as archive:
        archive.extractall(into, filter="data")
    return json.loads((HERE / f"format-{version}.json").read_text())
