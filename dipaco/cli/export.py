"""`export`: writes the whole model, or one path, for other programs."""

from argparse import Namespace

from dipaco.cli.screens.words import figure
from dipaco.cli.terminal import showing_progress
from dipaco.export.hub import address_of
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
            push=arguments.push,
            public=arguments.public,
            evaluate=not arguments.no_eval,
        )
        contents = export(folder, logs, request, choose_device(arguments.device), progress)
    if request.out:
        print(f"{contents.title(folder)} is in {request.out}, with its model card in README.md.")
    if request.push:
        access = "public" if request.public else "private"
        print(f"{contents.title(folder)} is at {address_of(request.push)}, which is {access}.")
        if not contents.licence:
            print("Its card states no licence. Set one on that page before you share it.")
    if figures := contents.figures:
        print(
            f"Its held-out perplexity is {figure(figures.perplexity, 2)}{' before quantising' * (contents.bits < 16)}, "
            f"and the routed model's is {figure(figures.routed, 2)}."
        )
    print(contents.usage)
