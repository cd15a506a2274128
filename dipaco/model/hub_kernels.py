"""Keeps bitsandbytes from fetching native code from the hub, as its import does on processors with AVX-512 bfloat16."""

import logging
import sys
from importlib import import_module


def import_bitsandbytes() -> None:
    """Import it with the `kernels` package hidden. Call this before importing it or peft, which imports it."""
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").disabled = True  # its one warning says to install `kernels`
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        sys.modules.pop("kernels", None)
        sys.modules.update({"kernels": kernels} if kernels else {})
