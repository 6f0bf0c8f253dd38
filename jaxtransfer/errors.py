"""Exception types, each with its own exit status on the command line, and message helpers."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence

FAILED_STATUS = 1
BAD_INPUT_STATUS = 2
INTERRUPTED_STATUS = 75


class InputError(ValueError):
    """The user's input is invalid. The message names the cause and the fix."""


class RunError(RuntimeError):
    """A run with valid input could not finish."""


class Interrupted(KeyboardInterrupt):
    """A run saved a checkpoint and stopped on request. The same call resumes it."""


def check_range(name: str, value: float, low: float, high: float) -> None:
    """Raises `InputError` unless the parameter `name` satisfies `low <= value <= high`."""
    if not low <= value <= high:
        raise InputError(f"{name}={value} must be from {low:,} to {high:,}.")


def format_install_hint(extra: str) -> str:
    """Returns a sentence with the command that installs the optional dependencies `extra`."""
    return f"In jaxtransfer's source directory, run: pip install '.[{extra}]'"


@contextlib.contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Converts a `ModuleNotFoundError` into an `InputError` that says how to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the extra `{extra}`. {format_install_hint(extra)}"
        ) from error


def join_phrases(phrases: Sequence[str], max_count: int = 3) -> str:
    """Joins the first `max_count` phrases and counts the rest, to keep a message short."""
    parts = list(phrases[:max_count])
    if len(phrases) > max_count:
        parts.append(f"and {len(phrases) - max_count} more")
    return "; ".join(parts)


def make_unknown_name_error(
    kind: str, name: str, valid_names: Iterable[str], fallback_hint: str = ""
) -> InputError:
    """Returns an error for an unknown `name`, which suggests the closest valid one.

    Args:
        kind: What `name` identifies, such as "preset".
        name: The name that the user gave.
        valid_names: The accepted names.
        fallback_hint: The hint if no name is close. By default, it lists `valid_names`.
    """
    by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.7)
    if matches:
        hint = f"Did you mean {by_lowercase[matches[0]]!r}?"
    else:
        hint = fallback_hint or f"Choose from: {', '.join(by_lowercase.values())}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")
