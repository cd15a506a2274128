"""`recover`: lists the histories that were replaced, or saves one."""

from argparse import Namespace

from dipaco.cli.terminal import command_line
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.policy import day_of
from dipaco.storage.replaced import KEPT_DAYS, Kept
from dipaco.workflows.recover import find_replaced, recover, replaced_in


def recover_command(arguments: Namespace) -> None:
    if arguments.out is None:
        if arguments.history or arguments.rest_from:
            raise DipacoError("Say where to write it: give --out a new folder.")
        return _list(arguments)
    folder, kept = find_replaced(arguments.dir, arguments.history)
    rest = arguments.rest_from and RunFolder.open(arguments.rest_from)
    if borrowed := recover(folder, kept, arguments.out, rest):
        print(f"These modules are those of {rest.path}, and may not have trained with the rest: {', '.join(borrowed)}.")
    print(f"Saved the history that {_fate(kept)} in {arguments.out}. Next, to measure it:")
    print(command_line("eval", arguments.out))


def _list(arguments: Namespace) -> None:
    found = replaced_in(arguments.dir)
    for folder, kept in found:
        state = "complete" if kept.complete else "unfinished"
        print(
            f"{kept.name}  run {folder.id[:12]}, {state}, {_fate(kept)} on {day_of(kept.time_ms)}, with up to "
            f"{kept.tokens:,} tokens of a module undone. Kept until {day_of(kept.expires_ms)}."
        )
    if found:
        print("To write one as a run's folder:")
        print(command_line("recover", arguments.dir, found[-1][1].name, "--out", "NEW_DIR"))
    else:
        print(f"{arguments.dir} keeps no history that was replaced. One is kept for {KEPT_DAYS} days.")


def _fate(kept: Kept) -> str:
    return "was taken back" if kept.taken_back else "lost a fork"
