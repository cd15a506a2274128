"""`eval`: measures a run's perplexity on a held-out split or on other text."""

import json
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from rich.table import Table
from rich.text import Text

from dipaco.cli.data_report import describe_tally, show_notes, table_of_figures
from dipaco.cli.screens.words import figure
from dipaco.cli.terminal import showing_progress, stderr, stdout
from dipaco.data.given_text import READING_SETTINGS, GivenText
from dipaco.model.device import choose_device
from dipaco.routing.routed_model import RoutedModel
from dipaco.run.errors import DipacoError, plain
from dipaco.run.events import Progress
from dipaco.run.folder import RunFolder
from dipaco.run.presets import setting_names
from dipaco.workflows.baseline import Baseline, Comparison, verdict
from dipaco.workflows.evaluate import Evaluation, evaluate
from dipaco.workflows.figures import Interval, brief_range, percent, percent_range
from dipaco.workflows.load_model import SplitName, added_held_out, held_out, open_model, open_tokenizer
from dipaco.workflows.open_result import opened

NO_VALUE = "(no value)"


def eval_command(arguments: Namespace) -> None:
    split: SplitName = arguments.split or "validation"
    if arguments.set and not arguments.data:
        raise DipacoError("--set says how to read --data. Give both, or neither.")
    if arguments.by is not None and not arguments.data:
        raise DipacoError(
            "--by needs records, and a run stores its held-out text without their fields. Add --data, with records "
            "that the run wasn't trained on."
        )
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
            model = load()
            score = evaluate(model, held_out(folder, split), progress, arguments.reroute, baseline=arguments.baseline)
            if texts := added_held_out(folder, split):
                added = evaluate(model, texts, progress, arguments.reroute, baseline=arguments.baseline)
    if arguments.json:
        print(json.dumps({"version": 1, **_as_json(score), **({"added": _as_json(added)} if added else {})}))
        return
    each_window = bool(score.perplexity_each_window) and len(score.paths) > 1 and folder.config.router.reads_all
    each_window &= not score.assistant or score.assistant.conversations < score.documents  # a chat keeps its path
    _print_summary(score, added, "your data" if arguments.data else f"the {split} split", each_window)
    if arguments.reroute:
        print(f"The path was chosen again every {arguments.reroute:,} tokens, so a document may count for several.")
    stdout.print("", _table_of_paths(score), sep="\n")
    if score.by:
        stdout.print("", _table_of_values(score, arguments.by, each_window), sep="\n")
    if score.baseline:
        _print_baseline(score, score.baseline, added, arguments.by, each_window)


def _as_json(score: Evaluation) -> dict[str, Any]:
    return {name: value for name, value in asdict(score).items() if value or name not in ("by", "baseline")}


def _print_summary(score: Evaluation, added: Evaluation | None, where: str, each_window: bool) -> None:
    print(f"Perplexity {figure(score.perplexity, 2)}, {score.bits_per_byte:.3f} bits per byte")
    print(f"on {score.tokens:,} tokens in {score.documents:,} documents of {where}.")
    if each_window:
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


def _table_of_paths(score: Evaluation) -> Table:
    table = table_of_figures("Path", "Documents", "Tokens", "Perplexity")
    for each in score.paths:
        table.add_row(each.path, f"{each.documents:,}", f"{each.tokens:,}", figure(each.perplexity, 2))
    return table


def _table_of_values(score: Evaluation, field: str, each_window: bool) -> Table:
    table = _table(plain(field), "Documents", "Tokens", "Perplexity", *["Each window"] * each_window)
    for each in score.by or ():
        figures = [figure(each.perplexity, 2), *[figure(each.perplexity_each_window, 2)] * each_window]
        table.add_row(_value(each.value), f"{each.documents:,}", f"{each.tokens:,}", *figures)
    return table


def _table(first: str, *others: str) -> Table:
    """Return a table in which long names are folded, so that neither they nor the figures are cut."""
    table = table_of_figures(first, *others)
    table.columns[0].overflow = "fold"
    for column in table.columns[1:]:
        column.no_wrap = True
    return table


def _value(value: str | None) -> Text:
    return Text(NO_VALUE, "dim") if value is None else Text(plain(value))


def _print_baseline(
    score: Evaluation, baseline: Baseline, added: Evaluation | None, field: str | None, each_window: bool
) -> None:
    rows: list[tuple[Text, Comparison | None]] = [
        (Text("All"), baseline),
        (Text("Each window"), baseline.each_window if each_window else None),
        (Text("Assistant"), baseline.assistant),
        (Text("Added text"), added.baseline if added else None),
    ]
    if len(score.paths) > 1:
        rows += zip((Text(f"Path {each.path}") for each in score.paths), baseline.paths, strict=True)
    stdout.print("", _table_of_changes("Perplexity", rows), sep="\n")
    if score.by and field:
        values = list(zip((_value(each.value) for each in score.by), baseline.by, strict=True))
        stdout.print("", _table_of_changes(plain(field), values), sep="\n")
    print("\nBefore is the starting model. Ranges are 95% intervals, and a change's is paired by document.")
    print(verdict(baseline.assistant or baseline) + " That is on the assistant's turns." * bool(baseline.assistant))


def _table_of_changes(title: str, rows: Sequence[tuple[Text, Comparison | None]]) -> Table:
    table = _table(title, "Before", "After", "Change", "Its range")
    for name, each in rows:
        if each:
            before, after = _with_error(each.before, each.before_interval), _with_error(each.after, each.after_interval)
            table.add_row(name, before, after, percent(each.change), percent_range(each.change_interval))
    return table


def _with_error(perplexity: float, interval: Interval) -> str:
    return figure(perplexity, 2) + (f" ({brief_range(interval)})" if interval else "")


def _score_sources(
    folder: RunFolder, load: Callable[[], RoutedModel], arguments: Namespace, progress: Progress
) -> Evaluation:
    """Score the text that --data names, and report what was left out."""
    for setting in setting_names(arguments.set):
        if setting not in READING_SETTINGS:
            raise DipacoError(f"`eval` can't set {plain(setting)!r}, only {', '.join(READING_SETTINGS)}.")
    given = GivenText(arguments.data, arguments.set, folder.config.data, arguments.by)
    survey = given.survey(open_tokenizer(folder))  # it may refuse, so before the model is loaded
    score = evaluate(
        load(),
        survey,
        progress,
        arguments.reroute,
        by_label=arguments.by is not None,
        baseline=arguments.baseline,
        held_out=False,
        leave_out=survey.tally.leave_out,
    )
    survey.tally.kept = score.documents
    show_notes(given.sources.notes)
    stderr.print(describe_tally(survey.tally))
    return score
