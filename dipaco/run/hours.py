"""A span of the day in local time, as `--hours` gives it. It may cross midnight."""

import re
from dataclasses import dataclass
from datetime import time

_CLOCK = r"([01]?\d|2[0-3]|24(?=-|$|:00))(?::([0-5]\d))?"


@dataclass(frozen=True)
class Hours:
    start: time
    end: time

    @classmethod
    def parse(cls, text: str) -> "Hours | None":
        if not (found := re.fullmatch(f"{_CLOCK}-{_CLOCK}", text, re.ASCII)):
            return None
        start, end = (time(int(found[at]) % 24, int(found[at + 1] or 0)) for at in (1, 3))
        return cls(start, end) if start != end else None

    def __contains__(self, now: time) -> bool:
        return self.start <= now < self.end if self.start < self.end else not self.end <= now < self.start

    def __str__(self) -> str:
        return f"{self.start:%H:%M}-{self.end:%H:%M}"
