"""Reads, writes, merges and compares unvalidated configs, as nested dictionaries."""

import copy
import hashlib
import json
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from jaxtransfer.errors import InputError

type Table = dict[str, Any]

MAX_FILE_BYTES = 1_000_000
TOML_NULL = "none"
"""The string that represents None, since TOML has no null."""

_TABLE_VALUED_KEYS = ("graft.units", "tuning.freeze_indices")
"""Settings whose value is a table. Its keys, such as file names, may contain dots."""


def read_toml(path: Path) -> Table:
    """Returns the contents of a TOML file, with "none" converted to None."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MB, the limit for a config file.")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return _replace_values(table, TOML_NULL, None)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, as TOML requires.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def dump_toml(table: Table) -> str:
    """Serializes `table` as TOML: the inverse of `read_toml`."""
    return tomli_w.dumps(_replace_values(table, None, TOML_NULL))


def _replace_values(table: Table, old: Any, new: Any) -> Table:
    """Returns a copy of the nested `table` in which each value equal to `old` is `new`."""
    result: Table = {}
    for key, value in table.items():
        if isinstance(value, dict):
            result[key] = _replace_values(value, old, new)
        else:
            result[key] = new if value == old else value
    return result


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> Table:
    """Returns the values of a nested table by dotted key. Lists and empty tables are leaves."""
    values: Table = {}
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, Mapping) and value and not key.endswith(_TABLE_VALUED_KEYS):
            values |= flatten_table(value, f"{key}.")
        else:
            values[key] = value
    return values


def apply_overrides(table: Table, changes: Mapping[str, Any]) -> Table:
    """Returns a copy of `table` with the nested or dotted `changes`. A number indexes a list.

    >>> apply_overrides({"a": {"b": 1, "c": [2, 3]}}, {"a": {"b": 0}, "a.c.1": 4})
    {'a': {'b': 0, 'c': [2, 4]}}
    """
    table = copy.deepcopy(table)
    for key, value in flatten_table(changes).items():
        *parents, last = key.split(".")
        node: Any = table
        for part in parents:
            index = _resolve_index(node, part, key)
            if isinstance(node, dict) and node.get(index) is None:
                node[index] = {}
            node = node[index]
        index = _resolve_index(node, last, key)
        if value == {} and isinstance(node, dict) and node.get(index):
            continue  # An empty table overrides nothing in an existing section.
        node[index] = copy.deepcopy(value)
    return table


def _resolve_index(node: Any, part: str, key: str) -> int | str:
    """Converts one `part` of the dotted `key` to a dictionary key or a list index of `node`."""
    if isinstance(node, dict):
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    raise InputError(f"Unknown key {key!r}: its parent has no entry {part!r}.")


def parse_assignments(assignments: Iterable[str]) -> Table:
    """Parses `KEY=VALUE` strings. A value is TOML, `none` to unset the key, or else a string.

    >>> parse_assignments(["agent.learning_rate=1e-4", "agent.loss = huber", "env.mode=none"])
    {'agent.learning_rate': 0.0001, 'agent.loss': 'huber', 'env.mode': None}
    """
    changes: Table = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(f"--set {assignment!r} must be KEY=VALUE.")
        try:
            changes[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            changes[key] = text
    return _replace_values(changes, TOML_NULL, None)


def describe_differences(
    first: Mapping[str, Any], second: Mapping[str, Any], labels: tuple[str, str]
) -> list[str]:
    """Returns one phrase for each key whose value differs between two flat tables.

    >>> describe_differences({"seed": 0}, {"seed": 1}, ("stored", "requested"))
    ['seed=0 (stored), seed=1 (requested)']
    """
    return [
        f"{key}={_format_value(first.get(key))} ({labels[0]}), "
        f"{key}={_format_value(second.get(key))} ({labels[1]})"
        for key in {**first, **second}
        if first.get(key) != second.get(key)
    ]


def compute_digest(value: Any) -> str:
    """Returns a short hash of a JSON value, independent of the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _format_value(value: Any) -> str:
    text = "unset" if value is None else str(value)
    return text if len(text) <= 60 else f"{text[:40]}...{text[-17:]}"
