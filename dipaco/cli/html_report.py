"""`report`: writes one HTML page on a run, to share."""

from argparse import Namespace

from dipaco.cli.terminal import showing_progress, stderr
from dipaco.model.device import choose_device
from dipaco.run.folder import RunFolder
from dipaco.workflows.report.page import write_report


def report_command(arguments: Namespace) -> None:
    device, prompts = choose_device(arguments.device), arguments.prompt
    with showing_progress() as progress:
        write_report(arguments.dir, arguments.out, device, prompts, progress, arguments.milestone, arguments.early_stop)
    print(f"Wrote {arguments.out}.")
    if not RunFolder.open(arguments.dir).config.data.allow_local:
        stderr.print("It has words and samples from the run's text. If that isn't public, read it before you share it.")
    elif prompts:
        stderr.print("Its samples may repeat the volunteers' own text. Read them before you share it.")
    else:
        stderr.print("It has no samples, as they might repeat the volunteers' own text. To add some, give --prompt.")
