"""Parameter trees: nested dictionaries whose leaves are addressed by path."""

from collections.abc import Mapping
from typing import Any

type Params = dict[str, Any]
"""A nested dictionary of arrays. A path such as `head/output/kernel` addresses one leaf."""


def get_subtree(params: Params, path: str) -> Params:
    """Returns the subtree of `params` at `path`."""
    for name in path.split("/"):
        params = params[name]
    return params


def replace_subtree(params: Params, path: str, subtree: Params) -> Params:
    """Returns a copy of `params` with the leaves of `subtree` at `path`."""
    return unflatten_params(flatten_params(params) | flatten_params(subtree, f"{path}/"))


def flatten_params(params: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of `params` by path. Each path starts with `prefix`."""
    leaves: dict[str, Any] = {}
    for name, value in params.items():
        path = prefix + name
        if isinstance(value, Mapping):
            leaves |= flatten_params(value, f"{path}/")
        else:
            leaves[path] = value
    return leaves


def unflatten_params(leaves: Mapping[str, Any]) -> Params:
    """Builds a tree from leaves by path: the inverse of `flatten_params`."""
    params: Params = {}
    for path, value in leaves.items():
        *parents, name = path.split("/")
        node = params
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return params


def find_shape_mismatches(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> list[str]:
    """Returns one phrase for each leaf that one flat tree lacks, or whose shapes differ."""

    def format_shape(leaves: Mapping[str, Any], path: str) -> str:
        return str(tuple(leaves[path].shape)) if path in leaves else "nothing"

    return [
        f"{path}: expected {format_shape(expected, path)}, found {format_shape(actual, path)}"
        for path in {**expected, **actual}
        if format_shape(expected, path) != format_shape(actual, path)
    ]
