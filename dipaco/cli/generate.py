"""`generate`: continues or answers a prompt, and prints the text as it is sampled."""

from argparse import Namespace

from dipaco.cli.terminal import stderr
from dipaco.model.device import choose_device
from dipaco.model.sampling import Sampling
from dipaco.run.errors import safe_lines
from dipaco.workflows.generate import continue_text, path_named
from dipaco.workflows.load_model import open_model
from dipaco.workflows.open_result import opened

TEXT_TOKENS, ANSWER_TOKENS = 64, 512  # an answer ends by itself


def generate_command(arguments: Namespace) -> None:
    sampling = Sampling(
        arguments.temperature, arguments.top_k, arguments.top_p, arguments.repetition_penalty, arguments.seed
    )
    with opened(arguments.dir, arguments.milestone, arguments.early_stop) as (folder, logs):
        path = None if arguments.path is None else path_named(folder.topology, arguments.path)
        routed = open_model(folder, choose_device(arguments.device), early_stop=arguments.early_stop, logs=logs)
        chat = folder.config.is_chat and not arguments.raw
        tokens = arguments.tokens or (ANSWER_TOKENS if chat else TEXT_TOKENS)
        continuation = continue_text(routed, arguments.prompt, tokens, sampling, path, chat)
    stderr.print(f"Path {routed.path_names[continuation.paths[0]]}:")
    print("" if chat else safe_lines(arguments.prompt), end="", flush=True)
    try:
        for piece in continuation.pieces:
            print(safe_lines(piece), end="", flush=True)
    finally:
        print()
    if later := continuation.paths[1:]:
        stderr.print(f"As the text grew, it went on with path {', then '.join(routed.path_names[n] for n in later)}.")
