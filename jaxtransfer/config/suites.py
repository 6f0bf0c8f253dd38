"""Benchmark suites: named lists of games, some with score weights or a protocol."""

import functools
import re
import tomllib
from collections.abc import Sequence
from importlib import resources
from typing import Any

from jaxtransfer.config import tables
from jaxtransfer.config.base import BaseConfig
from jaxtransfer.errors import InputError

_SUITE_NAME = re.compile(r"atari[\s_-]?(\d+k?)", re.IGNORECASE)


class Suite(BaseConfig):
    games: tuple[str, ...]
    weights: tuple[float, ...] = ()
    """The coefficient of each game in the suite's score. Empty if it has no score of its own."""
    protocol: tables.Table = {}  # noqa: RUF012 (pydantic copies it)
    """The settings that the benchmark prescribes, by dotted key."""


@functools.cache
def load_suites() -> dict[str, Suite]:
    """Returns every suite, by name."""
    table = tomllib.loads(resources.files(__package__).joinpath("suites.toml").read_text())
    return {name: Suite.parse(fields) for name, fields in table.items()}


def find_suite(name: Any) -> Suite | None:
    """Returns the suite with this name in any usual spelling, or None for the name of a game.

    >>> len(find_suite("Atari100k").games), find_suite("Pong")
    (26, None)
    """
    match = _SUITE_NAME.fullmatch(str(name).strip())
    if not match:
        return None
    suite = load_suites().get(f"atari-{match[1].lower()}")
    if suite is None:
        raise InputError(f"Unknown suite {name!r}. Choose from: {', '.join(load_suites())}.")
    return suite


def expand_suites(names: Sequence[Any]) -> list[Any]:
    """Returns `names`, with each suite replaced by its games."""
    games: list[Any] = []
    for name in names:
        suite = find_suite(name)
        games += suite.games if suite else [name]
    return games


def get_protocol(targets: Sequence[Any]) -> tables.Table:
    """Returns the settings that a suite among `targets` prescribes, by dotted key.

    Raises:
        InputError: If that protocol would also apply to targets outside its suite.
    """
    for name in targets:
        suite = find_suite(name)
        if not (suite and suite.protocol):
            continue
        if any(find_suite(other) is not suite for other in targets):
            raise InputError(
                f"targets={list(targets)} combines {name}, which has its own protocol, with other "
                "targets. Move those to another study."
            )
        return suite.protocol
    return {}
