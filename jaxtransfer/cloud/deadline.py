"""The time by which a machine is deleted, and the steps that precede it."""

import datetime
import time
from typing import NamedTuple, Self

_STOP_MARGIN_SECONDS = 15 * 60
_DELETE_MARGIN_SECONDS = 5 * 60


class Deadline(NamedTuple):
    """An absolute time, which a machine's replacements share."""

    timestamp: int

    @classmethod
    def from_hours(cls, max_hours: float) -> Self:
        return cls(int(time.time() + max_hours * 3600))

    @property
    def stop_time(self) -> int:
        """When the job gets SIGTERM, so that it saves a checkpoint."""
        return self.timestamp - _STOP_MARGIN_SECONDS

    @property
    def delete_time(self) -> int:
        """When the machine deletes itself, even if the job has not exited."""
        return self.timestamp - _DELETE_MARGIN_SECONDS

    @property
    def is_due(self) -> bool:
        return time.time() >= self.stop_time

    def __str__(self) -> str:
        return format_time(self.timestamp)


def format_time(timestamp: int) -> str:
    """Returns the time in RFC 3339.

    >>> format_time(86_400)
    '1970-01-02T00:00:00Z'
    """
    return f"{datetime.datetime.fromtimestamp(timestamp, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"
