"""`export`: writes the whole model, or one path, for other programs."""

from argparse import Namespace

from dipaco.model.device import choose_device
from dipaco.workflows.export import Request, export
from dipaco.workflows.generate import path_named
from dipaco.workflows.open_result import opened


def export_command(arguments: Namespace) -> None:
    with opened(arguments.dir, arguments.milestone, arguments.early_stop) as (folder, logs):
        path = None if arguments.path is None else path_named(folder.topology, arguments.path)
        request = Request(arguments.out, path, arguments.early_stop)
        contents = export(folder, logs, request, choose_device(arguments.device))
    print(f"{contents.title(folder)} is in {arguments.out}, with its model card in README.md.")
    print(contents.usage)
