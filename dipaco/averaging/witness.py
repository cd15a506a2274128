"""Remembers what keys have lately signed for one module, to notice when one signs two things for one place."""

from collections import OrderedDict
from collections.abc import Iterable

from dipaco.averaging.actions import Accuse
from dipaco.averaging.log import Log
from dipaco.averaging.trust import Trust
from dipaco.run.bundle import Bundle
from dipaco.run.evidence import Evidence, Turn, is_bound_to_its_place, place_of
from dipaco.run.schema import hash_of

MAX_PLACES = 128


class Witness:
    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._seen: OrderedDict[object, Turn] = OrderedDict()

    def see_fork(self, ours: Log, theirs: Log) -> list[Accuse]:
        """The commits at which two logs part, and the contributions that they merge directly."""
        fork, messages = ours.fork_round(theirs), list[Turn]()
        for entry in (*ours.entries[fork : fork + 1], *theirs.entries[fork : fork + 1]):
            messages += [entry, *(each for each in entry.inputs if not isinstance(each, Bundle))]
        return self.see(messages)

    def see(self, messages: Iterable[Turn]) -> list[Accuse]:
        """A reinstalled node can't know what it signed before, so messages from two lives only raise suspicion."""
        accusations = []
        for message in filter(is_bound_to_its_place, messages):
            first = self._seen.setdefault(place_of(message), message)
            if len(self._seen) > MAX_PLACES:
                self._seen.popitem(last=False)
            if first == message or message.signer in self._trust.convicted:
                continue
            if first.body.life == message.body.life:
                accusations.append(Accuse(Evidence.of_two(first, message)))
            else:
                self._trust.note_conduct(message.signer, hash_of(first.id, message.id), "unclear")
        return accusations
