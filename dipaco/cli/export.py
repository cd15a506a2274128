"""`export`: writes one path as a `transformers` model."""

from argparse import Namespace

from dipaco.workflows.export import export_path
from dipaco.workflows.generate import path_named
from dipaco.workflows.open_result import opened


def export_command(arguments: Namespace) -> None:
    with opened(arguments.dir, arguments.milestone, arguments.early_stop) as (folder, logs):
        path = path_named(folder.topology, arguments.path)
        export_path(folder, path, arguments.out, arguments.early_stop, logs)
    print(f"Path {folder.topology.paths[path].name} is in {arguments.out}, with its model card in README.md.")
    print("Load it with AutoModelForCausalLM and AutoTokenizer.")
