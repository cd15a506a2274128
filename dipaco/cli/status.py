"""`status`: reports once on a run's folder or on its swarm."""

import json
from argparse import Namespace
from dataclasses import replace

from dipaco.cli.data_report import render_data
from dipaco.cli.reports import check_report_flags, reporting, save_csv, save_plot
from dipaco.cli.screens.canvas import Canvas
from dipaco.cli.screens.views import report
from dipaco.cli.terminal import print_lines, run_until_stopped, stderr, stdout
from dipaco.monitoring.data_status import data_status
from dipaco.monitoring.history import History
from dipaco.monitoring.status import Status, build_status
from dipaco.peer.credentials import Credentials
from dipaco.run.errors import DipacoError
from dipaco.storage.locks import at_one_moment
from dipaco.storage.logs import load_logs

FILE_WIDTH = 160


def status_command(arguments: Namespace) -> None:
    if bool(arguments.dir) == bool(arguments.initial_peers):
        raise DipacoError("Give `status` either a run's DIR or --initial-peers.")
    check_report_flags(arguments)
    credentials, data = Credentials(arguments.run), None
    if arguments.dir:
        folder, logs = at_one_moment(arguments.dir, lambda folder: (folder, load_logs(folder)))
        credentials.require_run(folder.id)
        status = build_status(logs, history=(history := History()))
        data = data_status(folder)
    else:
        status, history = run_until_stopped(_swarm_status(arguments.initial_peers, credentials))
    _save(arguments, status, history)
    if arguments.json:
        print(json.dumps(status.model_dump() | (data.model_dump() if data else {}), indent=2))
        return
    if data is None or data.prepared:
        print_lines(report(status, output_canvas()))
    else:
        stdout.print(f"{arguments.dir} has its tokenizer, seed model and router, and no signed index yet.")
    if data:
        stdout.print(render_data(data))


def _save(arguments: Namespace, status: Status, history: History) -> None:
    for file, save in ((arguments.csv, save_csv), (arguments.plot, save_plot)):
        if file:
            save(file, status, history)
            stderr.print(f"Saved {file}.")
    if arguments.tensorboard or arguments.wandb:
        with reporting(arguments, status.run) as send:
            send(history.curve(len(status.paths), most=None), history.rewrites)


def output_canvas() -> Canvas:
    """Return the canvas for stdout. For a file or a pipe it is wide enough for every column."""
    canvas = Canvas.of(stdout)
    return canvas if stdout.is_terminal else replace(canvas, width=max(canvas.width, FILE_WIDTH))


async def _swarm_status(initial_peers: list[str], credentials: Credentials) -> tuple[Status, History]:
    from dipaco.monitoring.observer import observing  # a folder's status shouldn't wait for hivemind

    async with observing(initial_peers, credentials) as observer:
        return await observer.refresh(), observer.history
