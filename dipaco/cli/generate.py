"""`generate`: continues or answers a prompt, and prints the text as it is sampled."""

from argparse import Namespace
from collections.abc import Callable, Iterable

from dipaco.cli.terminal import stderr
from dipaco.model.device import choose_device
from dipaco.model.sampling import Sampling
from dipaco.run.errors import safe_lines
from dipaco.workflows.generate import ANSWER_TOKENS, TEXT_TOKENS, continue_text, path_named
from dipaco.workflows.load_model import open_model
from dipaco.workflows.open_result import opened


def generate_command(arguments: Namespace) -> None:
    sampling = sampling_of(arguments)
    with opened(arguments.dir, arguments.milestone, arguments.early_stop) as (folder, logs):
        path = None if arguments.path is None else path_named(folder.topology, arguments.path)
        routed = open_model(folder, choose_device(arguments.device), early_stop=arguments.early_stop, logs=logs)
        if routed.model.adapted:
            routed.model.adapted.bypass_peft()
        chat = folder.config.is_chat and not arguments.raw
        tokens = arguments.tokens or (ANSWER_TOKENS if chat else TEXT_TOKENS)
        written = continue_text(routed, arguments.prompt, tokens, sampling, path, chat)
        start = "" if chat else arguments.prompt
        print_reply(start, written.pieces, lambda: [routed.path_names[each] for each in written.paths])


def sampling_of(arguments: Namespace) -> Sampling:
    return Sampling(
        arguments.temperature, arguments.top_k, arguments.top_p, arguments.repetition_penalty, arguments.seed
    )


def print_reply(start: str, pieces: Iterable[str], paths: Callable[[], list[str]]) -> None:
    """Print a text as it is sampled, and the paths that write it."""
    stderr.print(f"Path {paths()[0]}:")
    print(safe_lines(start), end="", flush=True)
    try:
        for piece in pieces:
            print(safe_lines(piece), end="", flush=True)
    finally:
        print(flush=True)
    if later := paths()[1:]:
        stderr.print(f"As the text grew, it went on with path {', then '.join(later)}.")
