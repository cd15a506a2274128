"""`pause` and `resume`: set and clear the mark in the state folder that a running `join` watches."""

from argparse import Namespace

from dipaco.run.errors import DipacoError
from dipaco.storage.state_dir import StateDir


def pause_command(arguments: Namespace) -> None:
    _state_of(arguments).pause(True)
    print("Paused. The volunteer sends the work that it has, then frees the GPU until `dipaco-peer resume`.")


def resume_command(arguments: Namespace) -> None:
    state = _state_of(arguments)
    print("Resumed. If `join` is running, it goes on within its hours." if state.is_paused else "It wasn't paused.")
    state.pause(False)


def _state_of(arguments: Namespace) -> StateDir:
    if not arguments.state_dir.is_dir():
        raise DipacoError(f"No volunteer has used {arguments.state_dir}. Give the --state-dir that `join` was given.")
    return StateDir(arguments.state_dir, None)
