"""A run's policy: its manifest plus the organiser's amendments, which revoke keys, list mirrors and revise training.

Amendments of one key form a set, so two that were made apart never conflict, unless both bring the same revision. One
that names a successor ends that key's *term*: it sums up the rest, and nothing more that the key signs is accepted.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from datetime import UTC, datetime
from itertools import count, takewhile
from typing import Literal

from pydantic import Field

from dipaco.run.certificates import Member, open_certificate
from dipaco.run.config import Config, flattened
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.keys import Key, find_organiser_key, organiser_key_path
from dipaco.run.manifest import AddedText, Manifest, Shard
from dipaco.run.mirror_urls import MAX_MIRRORS, MirrorUrl
from dipaco.run.model_config import MAX_PATHS
from dipaco.run.schema import Count, Hash, Message, Name, PeerId, Positive, Schema, hash_of
from dipaco.run.signed import Signed
from dipaco.run.store import Blob
from dipaco.run.topology import topology_of

MAX_REVISIONS = 200
RunState = Literal["running", "paused", "ended"]
AMENDABLE = (
    "training.tokens_per_path",
    "training.learning_rate",
    "training.schedule",
    "training.weight_decay",
    "training.clip_norm",
    "training.inner_steps",
    "training.round_seconds",
    "training.stay_rounds",
    "training.least_rounds",
    "outer.learning_rate",
    "outer.momentum",
    "outer.momentum_quorum",
    "outer.sqrt_paths",
    "outer.weigh_shards",
    "curriculum.cycles",
    "curriculum.growth",
    "growth.at",
)
"""Any other setting is built into the stored weights, payloads or token files, or decides who may take part."""
_WITH_NEW_SHARDS = ("router.", "model.experts", "growth.experts")
MAX_AMENDMENT_CHARACTERS = 2_000_000  # of all together
MAX_AMENDMENTS = 256
MAX_LISTED = 10_000
MAX_TICKETS = 1000


class Sharding(Schema):
    """New shards, with the router that gives them."""

    router: Blob
    index: Blob
    shards: tuple[Shard, ...] = Field(min_length=1, max_length=MAX_PATHS)
    added: AddedText | None = Field(default=None, exclude_if=lambda added: added is None)  # that is in them

    @classmethod
    def of(cls, manifest: Manifest) -> "Sharding":
        return cls(router=manifest.router, index=manifest.index, shards=manifest.shards, added=manifest.added)


class RollbackPoint(Schema):
    round: Count
    commit: Hash


class Rollback(Schema):
    """A return to an earlier commit of each module. Commits of earlier revisions beyond these points are void."""

    paths: Positive
    points: dict[Name, RollbackPoint]


class Revision(Schema):
    """One numbered change to how the run trains. It carries the whole new config."""

    number: int = Field(ge=1, le=MAX_REVISIONS)
    config: Config
    state: RunState = "running"
    sharding: Sharding | None = None
    rollback: Rollback | None = None
    ended_ms: Count | None = Field(default=None, exclude_if=lambda time: time is None)  # if the swarm was told at once


def revised(manifest: Manifest, revision: Revision) -> Manifest:
    """Apply a revision to a manifest. Raise `Invalid` if it changes a setting that is fixed."""
    old, new = manifest.config, revision.config
    for name in changed_settings(old, new):
        if name not in (*AMENDABLE, "growth.tree.ordered") and not (
            revision.sharding and name.startswith(_WITH_NEW_SHARDS)
        ):
            raise Invalid(f"an amendment that changes {name}")
    if new.shapes[: len(old.shapes)] != old.shapes:
        raise Invalid("an amendment that undoes a split")
    slots = manifest.topology.slots
    if rollback := revision.rollback:
        every = (topology_of(slots, old.shapes[:end]) for end in range(1, len(old.shapes) + 1))
        if not any(len(each.paths) == rollback.paths and set(each.modules()) == set(rollback.points) for each in every):
            raise Invalid("an amendment that goes back to modules that the run never had")
    changes = {"config": new, "topology": topology_of(slots, new.shapes), **dict(revision.sharding or {})}
    return Manifest.parse(manifest.model_copy(update=changes).encode())


def changed_settings(old: Config, new: Config) -> list[str]:
    before, after = (dict(flattened(each.model_dump())) for each in (old, new))
    return [name for name in before | after if before.get(name) != after.get(name)]


class MirrorList(Schema):
    time_ms: Count  # within a term the latest list wins, whatever order they arrive in
    urls: tuple[MirrorUrl, ...] = Field(max_length=MAX_MIRRORS)


class NewTicket(Schema):
    """A change of the run's ticket. Tickets are named by their public keys."""

    time_ms: Count  # within a term the latest ticket wins, whatever order they arrive in
    ticket: PeerId
    former: tuple[PeerId, ...] = Field(max_length=MAX_TICKETS)
    kept_nodes: tuple[PeerId, ...] = Field(max_length=MAX_LISTED)  # which a former ticket still admits


class Amendment(Message):
    """A change to the run, signed by its organiser."""

    KIND = "amendment"
    run: Hash
    term: Count  # how many keys the organiser had before the one that signs
    revoked: tuple[PeerId, ...] = Field(default=(), max_length=MAX_LISTED)  # nodes' keys, or their owners'
    successor: PeerId | None = None
    kept_invitations: tuple[Hash, ...] = Field(default=(), max_length=MAX_LISTED)  # all others end with the term
    mirrors: MirrorList | None = Field(default=None, exclude_if=lambda mirrors: mirrors is None)
    new_ticket: NewTicket | None = Field(default=None, exclude_if=lambda new: new is None)
    revisions: tuple[Revision, ...] = Field(default=(), max_length=MAX_REVISIONS)


class Policy:
    """The state that results from a manifest and its amendments. It decides who may take part."""

    def __init__(self, run: Signed[Manifest]) -> None:
        self.run = run
        self.by_invitation = run.body.config.swarm.access == "invited"
        self.by_ticket = run.body.config.swarm.access == "ticket"
        self.is_open = run.body.config.swarm.access == "open"
        self.organisers = [run.signer]  # the present one last
        self.amendments: list[Signed[Amendment]] = []  # those in force, in the order of their terms
        self.revoked: set[str] = set()
        self.kept_invitations: set[str] = set()
        self.mirror_list: MirrorList | None = None
        self.new_ticket: NewTicket | None = None
        self.all_tickets = frozenset(filter(None, [run.body.ticket]))  # that it has ever had
        self.kept_nodes: frozenset[str] = frozenset()
        self.revisions: tuple[Revision, ...] = ()  # as far as they follow each other without a gap
        self.manifests = [run.body]  # as signed, and after each revision

    @property
    def mirrors(self) -> tuple[str, ...]:
        return self.mirror_list.urls if self.mirror_list else ()

    @property
    def ticket(self) -> str | None:
        return self.new_ticket.ticket if self.new_ticket else self.run.body.ticket

    @property
    def organiser(self) -> str:
        return self.organisers[-1]

    @property
    def term(self) -> int:
        """How many times the organiser's key has been replaced."""
        return len(self.organisers) - 1

    @property
    def digest(self) -> str:
        """A hash that is equal on nodes that know the same amendments."""
        return hash_of(*sorted(each.id for each in self.amendments))[:16] if self.amendments else ""

    def amend(self, amendments: Iterable[Signed[Amendment]]) -> list[Signed[Amendment]]:
        """Apply amendments, and return those that were new."""
        return [each for each in in_order(amendments) if self._add(each)]

    def would_take(self, amendment: Signed[Amendment]) -> bool:
        """Return whether an amendment is new. Raise as `amend` would, and change nothing."""
        trial = copy(self)
        trial.organisers, trial.revoked = [*self.organisers], {*self.revoked}
        return trial._add(amendment)

    def certificate_problem(self, key: str, certificate: str | None, time_ms: int) -> str | None:
        """Return why a certificate is invalid at that time, if it is.

        It ignores revocations and tickets. So the answer for a given time never changes, and a log can rest on it.
        """
        try:
            member = None if certificate is None else open_certificate(certificate)
        except Invalid as error:
            return f"it has {error}"
        if member and (member.key, member.run) != (key, self.run.id):
            return "it has the card of another key or run"
        if not self.by_invitation:
            return None
        if member is None or member.invitation is None:
            return "this run is by invitation, and it has none"
        if member.invitation.signer not in self.organisers:
            return "its invitation isn't signed by a key that this node knows as the organiser's"
        if (expires_ms := member.invitation.body.expires_ms) <= time_ms:
            return f"its invitation expired on {day_of(expires_ms)}"
        return None

    def refusal(self, key: str, certificate: str | None, time_ms: int) -> str | None:
        """Return why a key may not take part, by all that is known now, or None if it may."""
        if (problem := self.work_refusal(key, certificate, time_ms)) or not self.by_ticket:
            return problem
        present = key in self.kept_nodes or (
            certificate and open_certificate(certificate).ticket in (self.ticket, self.organiser)
        )
        return None if present else "the organiser has replaced its ticket"

    def work_refusal(self, key: str, certificate: str | None, time_ms: int) -> str | None:
        """Return why we take no work that a key has signed, or None if we do.

        Any ticket that the run has had is accepted, so replacing a ticket undoes no work.
        """
        if problem := self.certificate_problem(key, certificate, time_ms):
            return problem
        member = None if certificate is None else open_certificate(certificate)
        if key in self.revoked or (member and member.owner in self.revoked):
            return "the organiser has revoked it"
        if key in self.organisers[:-1] or (member and self._has_lapsed(member)):
            return "it rests on a key that the organiser has replaced"
        if self.by_ticket and not (member and member.ticket):
            return "this run takes a ticket, and it has none"
        if self.by_ticket and member and member.ticket not in self.all_tickets and member.ticket != self.organiser:
            return "its ticket isn't one that this node knows as the run's"
        return None

    def _has_lapsed(self, member: Member) -> bool:
        """Return whether a member's invitation ended when the organiser's key was replaced."""
        found = member.invitation
        return found is not None and found.signer != self.organiser and found.id not in self.kept_invitations

    def _add(self, amendment: Signed[Amendment]) -> bool:
        """Apply one amendment, and return whether it was new."""
        body = amendment.body
        if body.run != self.run.id or body.term > self.term or amendment.signer != self.organisers[body.term]:
            raise Invalid("an amendment that this run's organiser didn't sign")
        if body.term < self.term or amendment in self.amendments:
            return False
        others = [each for each in self.amendments if each.body.successor or not body.successor]
        size = sum(len(each.text) for each in (*others, amendment))
        if size > MAX_AMENDMENT_CHARACTERS or len(others) >= MAX_AMENDMENTS:
            raise Invalid("The run has as many amendments as it may. `amend --rotate-key` sums them up in one.")
        if body.revisions or body.successor:
            self._revise([amendment] if body.successor else [*others, amendment])
        self.amendments = [*others, amendment]
        if body.successor:
            self.organisers.append(body.successor)
            self.revoked, self.kept_invitations = set(), set(body.kept_invitations)
            self.mirror_list = None
        self.revoked.update(body.revoked)
        lists = filter(None, (self.mirror_list, body.mirrors))
        self.mirror_list = max(lists, key=lambda each: (each.time_ms, each.urls), default=None)
        if body.new_ticket or body.successor:
            self._change_ticket()
        return True

    def _change_ticket(self) -> None:
        since = max((number for number, each in enumerate(self.amendments) if each.body.successor), default=0)
        changes = [each.body.new_ticket for each in self.amendments[since:] if each.body.new_ticket]
        self.new_ticket = max(changes, key=lambda each: (each.time_ms, each.ticket), default=None)
        named = (ticket for each in changes for ticket in (each.ticket, *each.former))
        self.all_tickets = frozenset(filter(None, [self.run.body.ticket, *named]))
        self.kept_nodes = frozenset(self.new_ticket.kept_nodes if self.new_ticket else ())

    def _revise(self, amendments: Sequence[Signed[Amendment]]) -> None:
        """Rebuild the revisions and manifests from these amendments. If it raises, nothing has changed."""
        summed_up = max((number for number, each in enumerate(amendments) if each.body.successor), default=0)
        known: dict[int, Revision] = {}
        for revision in (revision for each in amendments[summed_up:] for revision in each.body.revisions):
            if known.setdefault(revision.number, revision) != revision:
                raise Invalid(
                    f"Two different amendments are the run's revision {revision.number}, so they were signed in "
                    "different folders. Delete the one that the swarm doesn't have from its `amendments` folder."
                )
        revisions = tuple(known[number] for number in takewhile(known.__contains__, count(1)))
        if revisions[: len(self.revisions)] != self.revisions:  # commits rest on them
            raise Invalid(
                "That change of key was signed in a folder that lacks some of the run's revisions. Delete it from "
                "that folder's `amendments`, and run `amend --rotate-key` again without --offline."
            )
        manifests = self.manifests[:]
        for revision in revisions[len(manifests) - 1 :]:
            manifests.append(revised(manifests[-1], revision))
        self.revisions, self.manifests = revisions, manifests


def in_order(amendments: Iterable[Signed[Amendment]]) -> list[Signed[Amendment]]:
    """Sort amendments by term, with the one that ends a term last in it."""
    return sorted(amendments, key=lambda each: (each.body.term, each.body.successor is None, each.id))


def require_organiser_key(policy: Policy, command: str) -> Key:
    if key := find_organiser_key(policy.organiser):
        return key
    path = organiser_key_path(policy.organiser if policy.term else None)
    raise DipacoError(
        f"`{command}` needs the key of the run's organiser, {policy.organiser}, and {path} is not it. "
        "Copy that file from the machine that has it."
    )


def day_of(time_ms: int) -> str:
    return f"{datetime.fromtimestamp(time_ms / 1000, UTC):%Y-%m-%d at %H:%M} UTC"
