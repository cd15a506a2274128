"""`generate`."""

from argparse import Namespace

from dipaco.model.device import choose_device
from dipaco.peer.using import open_model
from dipaco.run.errors import DipacoError, plain
from dipaco.run.folder import RunFolder


def generate_command(arguments: Namespace) -> None:
    folder = RunFolder.open(arguments.dir)
    if not arguments.prompt:
        raise DipacoError("The prompt is empty, and the router needs some text. Give a few words.")
    _, text = open_model(folder, choose_device(arguments.device)).continue_text(arguments.prompt, arguments.tokens)
    print(safe_lines(arguments.prompt + text))


def safe_lines(text: str) -> str:
    """Strangers trained the model, so its words can't be allowed to steer the terminal."""
    return "\n".join(plain(line, len(line)) for line in text.expandtabs(4).split("\n"))
