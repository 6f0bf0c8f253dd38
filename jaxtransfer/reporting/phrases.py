"""Formats counts, lists and ranges for the prose of a report."""

from collections.abc import Iterable, Sequence


def format_count(count: int, noun: str) -> str:
    """Returns `count` with the singular or the plural of `noun`.

    >>> format_count(1, "run"), format_count(1000, "run")
    ('1 run', '1,000 runs')
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_list(phrases: Sequence[str]) -> str:
    """Joins one or more `phrases` with commas and a final "and".

    >>> format_list(["a"]), format_list(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    *leading, last = phrases
    return f"{', '.join(leading)} and {last}" if leading else last


def format_range(values: Iterable[int]) -> str:
    """Returns the minimum and the maximum of `values`, or one number if they are equal.

    >>> format_range([3, 3]), format_range([5000, 3, 4])
    ('3', '3 to 5,000')
    """
    distinct = sorted(set(values))
    if len(distinct) == 1:
        return f"{distinct[0]:,}"
    return f"{distinct[0]:,} to {distinct[-1]:,}"
