"""Writes a run's loss history for other programs: CSV, a plot, TensorBoard, and Weights & Biases."""

import csv
import importlib
import io
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path
from types import ModuleType

from dipaco.monitoring.history import CurvePoint, History
from dipaco.monitoring.status import Status
from dipaco.run.errors import DipacoError, plain
from dipaco.run.files import write_atomically

PLOT_FORMATS = ("png", "svg", "pdf")
PLOT_POINTS = 500
COLUMNS = ("time", "path", "module", "round", "tokens", "tokens_so_far", "loss", "held_out_loss")
Sink = Callable[[int, dict[str, float]], None]


def check_report_flags(arguments: Namespace) -> None:
    """Refuse a report that can't be written, before the swarm is asked."""
    if plot := getattr(arguments, "plot", None):
        if plot.suffix.lower().removeprefix(".") not in PLOT_FORMATS:
            raise DipacoError(f"--plot can't write {plot}. End its name in .{', .'.join(PLOT_FORMATS)}.")
        _optional("matplotlib", "--plot")
    if arguments.tensorboard:
        _optional("tensorboardX", "--tensorboard")
    if arguments.wandb:
        _optional("wandb", "--wandb")


def save_csv(file: Path, status: Status, history: History) -> None:
    table = csv.writer(text := io.StringIO())
    table.writerow(COLUMNS)
    for each, so_far in zip(history.path_rounds, accumulate(each.tokens for each in history.path_rounds), strict=True):
        time = datetime.fromtimestamp(each.time_ms / 1000, UTC).isoformat(timespec="seconds") if each.time_ms else ""
        path = status.paths[each.path].name
        table.writerow([time, path, each.module, each.round, each.tokens, so_far, each.loss, each.held_out_loss])
    write_atomically(file, text.getvalue().encode())


def save_plot(file: Path, status: Status, history: History) -> None:
    points = history.curve(len(status.paths), PLOT_POINTS)
    curves = {"Training loss": [(each.tokens, each.loss) for each in points if each.loss is not None]}
    if measured := [(each.tokens, each.held_out_perplexity) for each in points if each.held_out_perplexity]:
        curves["Held-out perplexity"] = measured
    figure = _optional("matplotlib.figure", "--plot").Figure((5 * len(curves), 4), layout="constrained")
    for axes, (name, curve) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        axes.plot([x for x, _ in curve], [y for _, y in curve], marker="." if len(curve) < 50 else "")
        axes.set(xlabel="Tokens", ylabel=name)
        axes.grid(alpha=0.3)
    figure.suptitle(f"Run {status.run[:12]}")
    figure.savefig(content := io.BytesIO(), format=file.suffix[1:].lower(), dpi=120)
    write_atomically(file, content.getvalue())


@contextmanager
def reporting(arguments: Namespace, run: str) -> Iterator[Callable[[list[CurvePoint], int], None]]:
    """Yield a function that takes the whole curve and `History.rewrites`, and passes on what is new or has changed.

    A point's step is its tokens.
    """
    with ExitStack() as stack, ExitStack() as board:
        lasting = [stack.enter_context(_wandb(arguments.wandb, run))] if arguments.wandb else []
        sinks, reported, rewrites_then = lasting, 0, None

        def report(points: list[CurvePoint], rewrites: int) -> None:
            nonlocal sinks, reported, rewrites_then
            if arguments.tensorboard and rewrites != rewrites_then:
                board.close()
                sinks = [board.enter_context(_tensorboard(arguments.tensorboard, run)), *lasting]
                reported, rewrites_then = 0, rewrites
            for point in points:
                if point.tokens > reported:
                    reported, values = point.tokens, point.model_dump(exclude={"tokens"}, exclude_none=True)
                    for sink in sinks:
                        sink(point.tokens, values)

        yield report


@contextmanager
def _tensorboard(folder: Path, run: str) -> Iterator[Sink]:
    library = _optional("tensorboardX", "--tensorboard")
    # The whole curve is written each time, so it replaces the last one.
    with closing(library.SummaryWriter(str(folder.absolute() / run[:12]), purge_step=0, flush_secs=10)) as writer:

        def write(tokens: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, tokens)

        yield write


@contextmanager
def _wandb(project: str, run: str) -> Iterator[Sink]:
    wandb = _optional("wandb", "--wandb")
    # Only the curves: nothing of this machine, and not the command line, which has the swarm's addresses.
    settings = wandb.Settings(silent=True, console="off", disable_git=True, x_disable_stats=True, x_disable_meta=True)
    try:
        session = wandb.init(project=project, id=run[:32], name=run[:12], resume="allow", settings=settings)
    except wandb.Error as error:
        raise DipacoError(
            f"Weights & Biases didn't start: {plain(str(error))} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None

    def write(tokens: int, values: dict[str, float]) -> None:
        if tokens >= session.step:  # it has the earlier ones from last time
            session.log(values, step=tokens, commit=True)

    try:
        yield write
    finally:
        session.finish()


def _optional(module: str, flag: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise DipacoError(
            f"{flag} needs {package}. Run `pip install {package}`, or `pipx inject dipaco {package}`."
        ) from None
