"""`verify`: audits a run's folder and prints the result."""

from argparse import Namespace

from dipaco.cli.screens import sections
from dipaco.cli.status import output_canvas
from dipaco.cli.terminal import print_lines, showing_progress, stderr
from dipaco.run.errors import DipacoError
from dipaco.workflows.verify import verify_at


def verify_command(arguments: Namespace) -> None:
    with showing_progress() as progress:
        folder, audit = verify_at(arguments.dir, progress)
    for fault in audit.faults:
        stderr.print(f"fault: {fault}")
    if audit.faults:
        raise DipacoError(f"{folder.path} failed verification. Pull it again, or restore it from a copy.")
    print(f"Run {folder.id[:12]} by {folder.policy.organiser} is sound.")
    print(f"Checked {audit.files:,} files, {audit.commits:,} commits and {audit.contributions:,} contributions.")
    print(f"Recomputed {audit.digests:,} digests, and the {audit.merges:,} merges whose inputs are here.")
    if not folder.manifest.prepared:
        print("Its index isn't signed yet; `status` shows how far `prepare` has come.")
    if audit.absent_shard_files:
        print("The training shards are not here; `pull --with-data` fetches them.")
    if audit.absent_base_files:
        print("The base model is not all here, so it wasn't checked. It is checked when it is fetched from the hub.")
    if audit.credit:
        print()
        print_lines(sections.credit(audit.credit, folder.policy.revoked, output_canvas()))
