"""Proof of misconduct: signed messages that no honest node would have signed. It needs no signature of its own."""

from typing import Literal

from pydantic import Field

from dipaco.run.errors import Invalid
from dipaco.run.messages import Bundle, Commit, Contribution, Entry, Partial, open_commit, open_input
from dipaco.run.schema import Schema
from dipaco.run.signed import Signed, kind_of, open_signed

RoundMessage = Signed[Commit] | Signed[Contribution]
SignedMerge = Entry | Bundle[Partial]


class Evidence(Schema):
    """Either one merge that doesn't recompute, with its inputs' headers, or two messages that conflict."""

    version: Literal[1] = 1
    texts: tuple[str, ...] = Field(min_length=1, max_length=2)

    @classmethod
    def of_two(cls, one: RoundMessage, other: RoundMessage) -> "Evidence":
        """Make evidence of equivocation. A commit's own two lines are enough, without its inputs."""
        return cls(texts=tuple("\n".join(each.text.split("\n", 2)[:2]) for each in (one, other)))

    def merge(self) -> SignedMerge | None:
        """Return the merge that is said not to recompute, if any. Only its payloads can confirm that."""
        if len(self.texts) > 1:
            return None
        merged = (open_commit if kind_of(self.texts[0]) == Commit.KIND else open_input)(self.texts[0])
        if not isinstance(merged, Bundle):
            raise Invalid("evidence that shows no merge")
        return merged

    def accused(self, run: str) -> tuple[str, str]:
        """Return the accused key and what it did. For two conflicting messages, this is the whole check."""
        found: SignedMerge | RoundMessage
        if merged := self.merge():
            found, deed = merged, "signed a merge that doesn't recompute"
        else:
            found, other = map(_open_turn, self.texts)
            if (
                found == other
                or conflict_key(found) != conflict_key(other)
                or found.body.incarnation != other.body.incarnation
            ):
                raise Invalid("evidence whose two messages don't conflict")
            if not must_be_unique(found) or not must_be_unique(other):
                raise Invalid("evidence against `train`")
            two = "commits on one parent" if isinstance(found.body, Commit) else "contributions under one number"
            deed = f"signed two {two}"
        if found.body.run != run:
            raise Invalid("evidence from another run")
        return found.signer, deed


def conflict_key(message: RoundMessage) -> tuple[object, ...]:
    """Return what conflicting messages share. In one incarnation, a key signs one message for each such value."""
    body = message.body
    return message.signer, body.run, body.module, body.parent if isinstance(body, Commit) else body.sequence


def must_be_unique(message: RoundMessage) -> bool:
    """Return False for a message from `train`, whose organiser may train two copies of a folder."""
    return not (message.body.lock_step if isinstance(message.body, Commit) else message.body.lane)


def _open_turn(text: str) -> RoundMessage:
    return open_signed(Commit, text) if kind_of(text) == Commit.KIND else open_signed(Contribution, text)
