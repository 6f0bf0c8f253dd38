"""The user's own code in a config: an optimizer, a loss, a torso, a distance or a unit score.

A config holds only a reference, `module:name`. A training command pins it: it imports the object,
and appends a digest of its code, as `module:name@digest`. An object that is passed in Python gets
such a reference at once. Everything else calls `get_object`, which looks among the objects that
this process has pinned. So a reference in a stored file is never imported.
"""

import contextlib
import functools
import importlib
import itertools
import logging
import operator
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import AfterValidator

from jaxtransfer.config.base import BaseConfig, check_condition
from jaxtransfer.config.code_digest import compute_code_digest, is_user_module
from jaxtransfer.config.tables import flatten_table
from jaxtransfer.errors import InputError, make_unknown_name_error

KEYS_BY_KEYWORD = {
    "optimizer": "agent.optimizer",
    "loss_fn": "agent.loss",
    "torso": "torso",
    "feature_distance": "probe.feature_distance",
    "action_distance": "probe.action_distance",
    "score": "graft.score",
}
"""The config keys that take code, by the keyword argument that sets them."""

CODE_KEYS = tuple(KEYS_BY_KEYWORD.values())

_INSTANCE_SUFFIX = "(...)"
_REFERENCE = re.compile(r"[\w.]+:[\w.<>]+(\(\.\.\.\))?(@[0-9a-f]+)?")

_objects: dict[str, Any] = {}
"""By pinned reference. An entry is only ever replaced by an object with equal code."""

_logger = logging.getLogger(__name__)


class UserCodeError(InputError):
    """The user's code does not import, raises an exception, or returns an invalid result."""

    @classmethod
    def from_reference(cls, key: str, reference: str, problem: str) -> "UserCodeError":
        return cls(f"{key}={get_name(reference)} {problem.removesuffix('.')}.")


def is_reference(value: object) -> bool:
    return isinstance(value, str) and bool(_REFERENCE.fullmatch(value))


def get_name(reference: str) -> str:
    """Returns `reference` without its digest."""
    return reference.partition("@")[0]


def get_module_name(reference: str) -> str:
    return reference.partition(":")[0]


def format_reference(reference: str) -> str:
    """Returns a short form for labels.

    >>> format_reference("losses:make.<locals>.compute_loss@3fa2c1d07b9e")
    'compute_loss@3fa2c1'
    """
    name, separator, digest = reference.partition("@")
    return re.split("[:.]", name.removesuffix(_INSTANCE_SUFFIX))[-1] + separator + digest[:6]


def make_reference_validator(*builtin_names: str) -> AfterValidator:
    """Returns the validator of a field that takes a reference, or one of `builtin_names`."""

    def validate_value(value: str) -> str:
        choices = f"{', '.join(builtin_names)} or " if builtin_names else ""
        is_valid = value in builtin_names or is_reference(value)
        check_condition(is_valid, f"must be {choices}module:function")
        return value

    return AfterValidator(validate_value)


def get_references(config: BaseConfig) -> dict[str, str]:
    """Returns the references in a run's config, by dotted key."""
    values = {key: operator.attrgetter(key)(config) for key in CODE_KEYS}
    return {key: value for key, value in values.items() if is_reference(value)}


def map_keywords(**arguments: Any) -> dict[str, Any]:
    """Returns the keyword `arguments` that are not None, by config key."""
    for name in arguments.keys() - KEYS_BY_KEYWORD.keys():
        raise make_unknown_name_error("argument", name, KEYS_BY_KEYWORD)
    return {KEYS_BY_KEYWORD[name]: value for name, value in arguments.items() if value is not None}


def to_reference(value: Any) -> Any:
    """Pins a function, a module or an optimizer. Any other value is returned for validation."""
    if not (callable(value) or is_optimizer(value)):
        return value
    return _pin_object(value, _derive_name(value))


def replace_objects(table: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config's or a study's `table` by dotted key, with references for its code."""
    values = flatten_table(table)
    for key, value in values.items():
        if key.removeprefix("grid.").removeprefix("train_sources.") in CODE_KEYS:
            is_sequence = type(value) in (list, tuple)  # An optax optimizer is a named tuple.
            values[key] = list(map(to_reference, value)) if is_sequence else to_reference(value)
    return values


def pin_reference(key: str, reference: str, directory: Path | None = None) -> str:
    """Returns `reference` with the digest of its present code. Only this function imports.

    Args:
        key: The config key that holds `reference`, for error messages.
        reference: From the config, study or call that the user has given to a command.
        directory: Searched for the module before the working directory and `sys.path`.
    """
    name = get_name(reference)
    value = _objects[reference] if reference in _objects else import_object(key, name, directory)
    pinned = _pin_object(value, name)
    if reference not in (name, pinned):
        _logger.warning("The code of %s=%s has changed, and is now %s.", key, reference, pinned)
    return pinned


def is_loaded(reference: str) -> bool:
    """Returns whether `pin_reference` needs to import no module."""
    return reference in _objects or get_module_name(reference) in sys.modules


def import_object(key: str, name: str, directory: Path | None = None) -> Any:
    """Imports `module:name`. The arguments are those of `pin_reference`."""
    if "<" in name or name.endswith(_INSTANCE_SUFFIX):
        problem = "was passed as a Python object, and cannot be imported. Pass that object again"
        raise UserCodeError.from_reference(key, name, problem)
    directories = [str(path) for path in (directory, Path.cwd()) if path]
    sys.path[:0] = directories
    importlib.invalidate_caches()
    try:
        value = pkgutil.resolve_name(name)
    except Exception as error:
        searched = ", ".join(dict.fromkeys(directories))
        problem = f"cannot be imported from {searched} or sys.path: {_format_error(error)}"
        raise UserCodeError.from_reference(key, name, problem) from error
    finally:
        for path in directories:
            sys.path.remove(path)
    if not (callable(value) or is_optimizer(value)):
        problem = f"must be a function, but has the type {type(value).__name__}"
        raise UserCodeError.from_reference(key, name, problem)
    return value


def get_object(reference: str) -> Any:
    """Returns the object that this process has pinned as `reference`."""
    if reference not in _objects:
        raise UserCodeError(
            f"The code {reference} was not given to this command, and a name in a stored file is "
            "never imported. Pass it again."
        )
    return _objects[reference]


def add_objects(objects: Mapping[str, Any]) -> None:
    """Adds the objects that the parent process has pinned, by reference."""
    _objects.update(objects)


@contextlib.contextmanager
def report_errors(key: str, reference: str) -> Iterator[None]:
    """Converts an exception in the user's code to an error that names that code."""
    try:
        yield
    except UserCodeError:
        raise
    except Exception as error:
        problem = f"raised {_format_error(error)}"
        raise UserCodeError.from_reference(key, reference, problem) from error


def _pin_object(value: Any, name: str) -> str:
    reference = f"{name}@{compute_code_digest(value)}"
    _objects[reference] = value
    return reference


def is_optimizer(value: Any) -> bool:
    return hasattr(value, "init") and hasattr(value, "update")


def _derive_name(value: Any) -> str:
    """Returns `module:name` for a function or a class, and `module:Class(...)` for an instance."""
    if isinstance(value, functools.partial):
        return _derive_name(value.func).removesuffix(_INSTANCE_SUFFIX) + _INSTANCE_SUFFIX
    if not hasattr(value, "__qualname__") or hasattr(value, "__func__"):
        return _derive_name(getattr(value, "__func__", type(value))) + _INSTANCE_SUFFIX
    module_name = getattr(value, "__module__", None) or "__main__"
    if not is_user_module(sys.modules.get(module_name)):  # optax._src.alias exports to optax.
        package, *parts = module_name.split(".")
        module_name = ".".join([package, *itertools.takewhile(lambda part: part[0] != "_", parts)])
    return re.sub(r"[^\w.:<>]", "_", f"{module_name}:{value.__qualname__}")


def _format_error(error: Exception) -> str:
    """Returns the first line, since JAX's messages go on for paragraphs."""
    return f"{type(error).__name__}: {error}".partition("\n")[0]
