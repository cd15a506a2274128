"""What `amend --data` does before it signs, and what it says afterwards."""

from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dipaco.cli.data_report import describe_shards, describe_tally, show_notes
from dipaco.cli.terminal import command_line, showing_progress, stderr
from dipaco.data.given_text import GivenText
from dipaco.data.preparation import Preparation
from dipaco.run.folder import RunFolder
from dipaco.run.phase import Phase
from dipaco.run.policy import require_organiser_key
from dipaco.storage.progress import least_progress, phase_of
from dipaco.storage.switching import Logs

if TYPE_CHECKING:
    from dipaco.workflows.add_text import NewText


def draft_text(folder: RunFolder, given: GivenText, arguments: Namespace) -> "NewText":
    from dipaco.model.device import choose_device  # a refusal shouldn't wait for torch
    from dipaco.workflows.add_text import draft_new_text, plan_of

    folder = folder.in_phase(Phase(folder.policy))
    key, plan, device = require_organiser_key(folder.policy, "amend"), plan_of(folder), choose_device(arguments.device)
    who = "anyone who joins the run" if folder.policy.is_open else "every volunteer"
    notes = [f"This text will go to {who}, and can't be taken back. To stop before it is signed, press Ctrl-C."]
    if not Preparation(folder).hash_files():
        notes.append("The run has no list of the documents that `init` read, so any of them here would be in it twice.")
    show_notes(notes)
    with showing_progress() as progress:
        new = draft_new_text(folder, plan, given, key, device, progress)
    show_notes(given.sources.notes)
    print(describe_tally(new.tally))
    return new


def print_added(folder: RunFolder, new: "NewText", logs: Logs, settings: Sequence[str]) -> None:
    """Say how much was added, how often it will be trained on, and how it reaches the volunteers."""
    before, after = folder.policy.manifests[-2:]
    tokens = after.corpus_tokens
    added, length = tokens - before.corpus_tokens, after.config.training.tokens_per_path
    left = after.config.whole_tokens - phase_of(logs).paths * least_progress(logs)
    print(
        f"Added {added:,} tokens, which are {added / tokens:.1%} of the run's text. "
        f"In the rest of the run they are trained on about {left / tokens:,.2f} times."
    )
    print(describe_shards(folder.moved_on(), new.tally))
    if "training.tokens_per_path" not in settings:
        lengthened = length > before.config.training.tokens_per_path
        why = "`init` had shortened the run for lack of text, so it is longer now" if lengthened else "Its length stays"
        print(f"{why}. To set another: {command_line('amend', folder.path, '--set', 'training.tokens_per_path=N')}")
    if not new.addition.record.held_out:
        stderr.print("note: These documents are too few to hold any out, so `eval` can't tell about them.")
    print(f"Volunteers fetch the new files from a `bootstrap` that serves {folder.path}", end="")
    print(", or from a mirror after `publish`." if folder.policy.mirrors else ".")
