"""What became of each record of the sources."""

from collections import Counter
from dataclasses import dataclass, field

from dipaco.data.sources import LeftOut


@dataclass
class Tally:
    kept: int = 0
    left_out: dict[str, int] = field(default_factory=dict)  # by reason
    examples: dict[str, str] = field(default_factory=dict)  # the first place of each reason
    tokens_cut: int = 0  # from kept documents, as less than the least bucket

    @property
    def read(self) -> int:
        return self.kept + sum(self.left_out.values())

    def leave_out(self, record: LeftOut) -> None:
        self.left_out[record.reason] = self.left_out.get(record.reason, 0) + 1
        if record.where:
            self.examples.setdefault(record.reason, record.where)

    def __add__(self, other: "Tally") -> "Tally":
        left_out = dict(Counter(self.left_out) + Counter(other.left_out))
        return Tally(
            self.kept + other.kept, left_out, other.examples | self.examples, self.tokens_cut + other.tokens_cut
        )
