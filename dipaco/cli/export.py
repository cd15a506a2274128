"""`export`: writes the whole model, or one path, for other programs."""

from argparse import Namespace

from dipaco.cli.screens.words import figure
from dipaco.cli.terminal import showing_progress
from dipaco.model.device import choose_device
from dipaco.workflows.export import Request, export
from dipaco.workflows.generate import path_named
from dipaco.workflows.open_result import opened


def export_command(arguments: Namespace) -> None:
    with (
        opened(arguments.dir, arguments.milestone, arguments.early_stop) as (folder, logs),
        showing_progress() as progress,
    ):
        request = Request(
            out=arguments.out,
            path=None if arguments.path is None else path_named(folder.topology, arguments.path),
            early_stop=arguments.early_stop,
            merged=arguments.merged,
            format=arguments.format,
            bits=arguments.bits,
            evaluate=not arguments.no_eval,
        )
        contents = export(folder, logs, request, choose_device(arguments.device), progress)
    print(f"{contents.title(folder)} is in {arguments.out}, with its model card in README.md.")
    if figures := contents.figures:
        print(
            f"Its held-out perplexity is {figure(figures.perplexity, 2)}{' before quantising' * (contents.bits < 16)}, "
            f"and the routed model's is {figure(figures.routed, 2)}."
        )
    print(contents.usage)
