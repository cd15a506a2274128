"""`eval` and `generate`."""

import json
from argparse import Namespace
from dataclasses import asdict

from dipaco.cli.terminal import showing_progress
from dipaco.data.sources import Sources
from dipaco.model.device import choose_device
from dipaco.peer.using import Split, held_out, open_model
from dipaco.run.errors import DipacoError, plain
from dipaco.run.folder import RunFolder


def eval_command(arguments: Namespace) -> None:
    folder = RunFolder.open(arguments.dir)
    split: Split = arguments.split or "validation"
    texts = Sources(arguments.data, folder.config.data.text_field) if arguments.data else held_out(folder, split)
    with showing_progress() as progress:
        score = open_model(folder, choose_device(arguments.device)).score(texts, progress)
    if arguments.json:
        print(json.dumps({"version": 1, **asdict(score)}))
    else:
        where = "your data" if arguments.data else f"the {split} split"
        print(f"Perplexity {score.perplexity:.2f}, {score.bits_per_byte:.3f} bits per byte")
        print(f"on {score.tokens:,} tokens in {score.documents:,} documents of {where}.")


def generate_command(arguments: Namespace) -> None:
    folder = RunFolder.open(arguments.dir)
    if not arguments.prompt:
        raise DipacoError("The prompt is empty, and the router needs some text. Give a few words.")
    _, text = open_model(folder, choose_device(arguments.device)).continue_text(arguments.prompt, arguments.tokens)
    print(safe_lines(arguments.prompt + text))


def safe_lines(text: str) -> str:
    """Strangers trained the model, so its words can't be allowed to steer the terminal."""
    return "\n".join(plain(line, len(line)) for line in text.expandtabs(4).split("\n"))
