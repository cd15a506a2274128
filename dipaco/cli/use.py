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
    if arguments.set and not arguments.data:
        raise DipacoError("--set says how to read --data. Give both, or neither.")
    reading = _reading_settings(arguments.set)
    sources = Sources(arguments.data, reading) if arguments.data else None
    model = open_model(folder, choose_device(arguments.device))
    with showing_progress() as progress:
        if sources:
            most = reading.max_documents or math.inf
            if reading.max_tokens:
                counting = Survey(sources.parts, silent, most)
                most = min(most, documents_within(reading.max_tokens, counting, model.tokenizer))
            survey = Survey(sources.parts, silent, most)
        score = model.score(survey if sources else held_out(folder, split), progress)
    if sources:
        show_notes(sources.notes)
        if short := survey.tally.kept - score.documents:
            survey.tally.kept -= short
            survey.tally.left_out[f"have no more than the {ROUTING_TOKENS} tokens that the router sees"] = short
        stderr.print(describe_tally(survey.tally))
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
