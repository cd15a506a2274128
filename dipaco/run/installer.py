"""How to add a package to the environment that this program runs in."""

import importlib.util
import shlex
import sys


def installer() -> str:
    """Return the command that installs into our own environment, which under pipx or uv isn't the shell's."""
    python = shlex.quote(sys.executable)
    return f"{python} -m pip install" if importlib.util.find_spec("pip") else f"uv pip install --python {python}"
