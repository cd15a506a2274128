"""`eval`: measures a run's perplexity on a held-out split or on other text."""

import json
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict

from rich.console import Console
from rich.table import Table

from dipaco.cli.data_report import describe_tally, show_notes, table_of_figures
from dipaco.cli.screens.words import figure
from dipaco.cli.terminal import showing_progress, stderr
from dipaco.data.given_text import READING_SETTINGS, GivenText
from dipaco.model.device import choose_device
from dipaco.routing.routed_model import RoutedModel
from dipaco.routing.scoring import Score
from dipaco.run.errors import DipacoError, plain
from dipaco.run.events import Progress
from dipaco.run.folder import RunFolder
from dipaco.run.presets import setting_names
from dipaco.workflows.load_model import SplitName, added_held_out, held_out, open_model
from dipaco.workflows.open_result import opened


def eval_command(arguments: Namespace) -> None:
    split: SplitName = arguments.split or "validation"
    if arguments.set and not arguments.data:
        raise DipacoError("--set says how to read --data. Give both, or neither.")
    with (
        opened(arguments.dir, arguments.milestone, arguments.early_stop) as (folder, logs),
        showing_progress() as progress,
    ):

        def load() -> RoutedModel:
            return open_model(folder, choose_device(arguments.device), early_stop=arguments.early_stop, logs=logs)

        added = None
        if arguments.data:
            score = _score_sources(folder, load, arguments, progress)
        else:
            score = (model := load()).score(held_out(folder, split), progress, arguments.reroute)
            if texts := added_held_out(folder, split):
                added = model.score(texts, progress, arguments.reroute)
    if arguments.json:
        print(json.dumps({"version": 1, **asdict(score), **({"added": asdict(added)} if added else {})}))
    else:
        where = "your data" if arguments.data else f"the {split} split"
        print(f"Perplexity {figure(score.perplexity, 2)}, {score.bits_per_byte:.3f} bits per byte")
        print(f"on {score.tokens:,} tokens in {score.documents:,} documents of {where}.")
        if score.perplexity_each_window and len(score.paths) > 1 and folder.config.router.reads_all:
            print(f"With the path chosen anew for each window, it is {figure(score.perplexity_each_window, 2)}.")
        if answers := score.assistant:
            print(
                f"The assistant's turns: perplexity {figure(answers.perplexity, 2)} "
                f"on {answers.tokens:,} tokens in {answers.conversations:,} conversations."
            )
        if added:
            print(
                f"Apart from those, the added text has perplexity {figure(added.perplexity, 2)}, "
                f"{added.bits_per_byte:.3f} bits per byte, in {added.documents:,} held-out documents."
                + (f" Its assistant's turns have {figure(added.assistant.perplexity, 2)}." if added.assistant else "")
            )
        if arguments.reroute:
            print(f"The path was chosen again every {arguments.reroute:,} tokens, so a document may count for several.")
        Console(highlight=False).print("", _table_of_paths(score), sep="\n")


def _table_of_paths(score: Score) -> Table:
    table = table_of_figures("Path", "Documents", "Tokens", "Perplexity")
    for each in score.paths:
        table.add_row(each.path, f"{each.documents:,}", f"{each.tokens:,}", figure(each.perplexity, 2))
    return table


def _score_sources(
    folder: RunFolder, load: Callable[[], RoutedModel], arguments: Namespace, progress: Progress
) -> Score:
    """Score the text that --data names, and report what was left out."""
    for setting in setting_names(arguments.set):
        if setting not in READING_SETTINGS:
            raise DipacoError(f"`eval` can't set {plain(setting)!r}, only {', '.join(READING_SETTINGS)}.")
    given, model = GivenText(arguments.data, arguments.set, folder.config.data), load()
    survey = given.survey(model.tokenizer)
    score = model.score(survey, progress, arguments.reroute, held_out=False, leave_out=survey.tally.leave_out)
    survey.tally.kept = score.documents
    show_notes(given.sources.notes)
    stderr.print(describe_tally(survey.tally))
    return score
