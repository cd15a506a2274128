"""Brings a folder's logs up to those from elsewhere: for `pull`, and both ways between a `bootstrap` and its DIR.

Fork choice is for each module by itself. Applied so to two whole histories, it could leave some modules from each,
which never trained together. So the two are compared as a whole first, and the caller refuses a mix.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from dipaco.averaging.log import Log, outranks
from dipaco.averaging.rules import Rules
from dipaco.run.errors import DipacoError
from dipaco.run.files import remove_for_good, write_atomically
from dipaco.run.folder import RunFolder
from dipaco.run.phase import Phase
from dipaco.storage.logs import has_log, is_stored, load_or_set_aside, move_on, save_log
from dipaco.storage.progress import phase_of
from dipaco.storage.replaced import Kept, Replaced, is_worth_keeping

Logs = Mapping[str, Log]
HALF_SWITCHED = "has modules of two histories, as a `pull` or `bootstrap` was cut short while it switched them"


def require_one_history(folder: RunFolder) -> None:
    if folder.switching.exists():
        raise DipacoError(f"{folder.path} {HALF_SWITCHED}. Run that command again.")


def carried_over(logs: Logs, phase: Phase) -> dict[str, Log]:
    """Return the logs in another phase.

    A new module starts as a copy of its ancestor, and voided commits are dropped.
    """
    before = phase_of(logs)
    if (before.revision, before.paths) == (phase.revision, phase.paths):
        return dict(logs)
    parents = {module: phase.module_in(before, module) for module in phase.modules}
    return {
        module: Log(Rules.of(phase, module)).following(logs[parent].entries)
        for module, parent in parents.items()
        if parent in logs
    }


@dataclass(frozen=True)
class Switch:
    """A comparison of a folder's logs with others, which `make` then carries out."""

    folder: RunFolder  # in the phase that it will be in
    ours: Logs
    theirs: Logs  # may lack modules
    given_up: frozenset[str] = frozenset()  # modules in which the swarm didn't believe our branch

    @classmethod
    def plan(
        cls, folder: RunFolder, theirs: Logs, latest: bool = False, split: bool = True, known: Logs | None = None
    ) -> "Switch":
        """Compare the logs, and change nothing but to set a damaged one aside.

        Those that are `known` aren't read again.
        """
        before, other = folder.moved_on(latest=latest), phase_of(theirs)
        splits = [each.paths for each in (folder.phase, *[other] * split) if each.since == before.phase.since]
        after = before.moved_on(max(splits, default=1), latest)
        loaded = {
            module: log
            if (log := (known or {}).get(module)) and is_stored(before, log)
            else load_or_set_aside(before, module)
            for module in before.modules
        }
        whole = {  # a log with voided commits has no state to go with what is left of it
            module: log
            for module, log in carried_over(theirs, after.phase).items()
            if log.round == theirs[after.phase.module_in(other, module)].round
        }
        return cls(after, carried_over(loaded, after.phase), whole)

    @property
    def ahead(self) -> list[str]:
        """The modules in which the folder has more work."""
        better = (module for module, log in self.theirs.items() if outranks(self.ours[module].head, log.head))
        return [module for module in better if module not in self.given_up]

    @property
    def behind(self) -> list[str]:
        return [module for module, log in self.theirs.items() if outranks(log.head, self.ours[module].head)]

    @property
    def parted(self) -> bool:
        """Whether these are two histories, and not one at two moments."""
        ahead = set(self.ahead)
        pairs = (
            (log, self.ours[name]) if name in ahead else (self.ours[name], log) for name, log in self.theirs.items()
        )
        return any(is_worth_keeping(loser, winner) for loser, winner in pairs)

    @property
    def taken(self) -> dict[str, Log]:
        """The logs of theirs that the folder will have."""
        ahead = set(self.ahead)
        return {module: log for module, log in self.theirs.items() if module not in ahead}

    @property
    def result(self) -> dict[str, Log]:
        return {**self.ours, **self.taken}

    def make(self, folder: RunFolder, now: float) -> Kept | None:
        """Save the logs of `taken`, whose blobs must be in the folder that `plan` was given.

        Return the archived loser.
        """
        after, taken = self.folder, self.taken
        folder.save_amendments()
        latest = after.phase.revision == len(folder.policy.revisions)
        move_on(move_on(folder, latest=latest), after.phase.paths, latest)
        replaced = Replaced(after)
        replaced.prune(now)
        kept = replaced.keep_losers(self.ours, taken, now)
        if self.parted:
            write_atomically(after.switching, b"")
        for module, log in taken.items():
            if log.head != self.ours[module].head or not has_log(after, module):
                save_log(after, log, self.ours[module])
        remove_for_good(after.switching)
        return kept
