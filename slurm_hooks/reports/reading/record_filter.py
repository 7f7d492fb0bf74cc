"""Which records a report is about."""

import math
from dataclasses import dataclass
from datetime import datetime

from .record_lines import Brief


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A filter on records. One belongs to the period in which it ended, so that periods add up."""

    since_s: float = -math.inf
    until_s: float = math.inf
    cluster: str | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None

    def admits(self, record: Brief) -> bool:
        return (
            self.since_s <= record.end < self.until_s
            and self.cluster in (None, record.cluster)
            and self.user in (None, record.user)
            and self.account in (None, record.account)
            and self.partition in (None, record.partition)
        )

    def describe(self) -> str:
        names = ("cluster", "user", "account", "partition")
        parts = [f"{name} {value}" for name in names if (value := getattr(self, name)) is not None]
        limits = (("from", self.since_s), ("before", self.until_s))
        period = [f"{word} {minute(at_s)}" for word, at_s in limits if math.isfinite(at_s)]
        if period:
            parts.append("ended " + " and ".join(period))
        return ", ".join(parts)


def minute(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s):%Y-%m-%d %H:%M}"
