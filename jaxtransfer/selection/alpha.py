"""Parses alpha, the weight of the feature distance in Eq. 17 of the paper."""

import decimal
from typing import Final, Literal

from jaxtransfer.errors import InputError

type Alpha = float | Literal["actions", "features"]

DEFAULT_ALPHA: Final = "actions"
MAX_ALPHAS = 10_001


def parse_alphas(alpha: float | str) -> list[Alpha]:
    """Parses one alpha or a range of them.

    >>> parse_alphas("0:1:0.25"), parse_alphas("actions")
    ([0.0, 0.25, 0.5, 0.75, 1.0], ['actions'])

    Args:
        alpha: A number in [0, 1], `actions`, `features`, or an inclusive range `START:STOP:STEP`.

    Returns:
        The alphas, in increasing order.

    Raises:
        InputError: If `alpha` is malformed, or has more than `MAX_ALPHAS` values.
    """
    text = str(alpha).strip().lower()
    if text in ("actions", "features"):
        return [text]  # type: ignore[list-item]
    try:
        start, stop, step = _parse_range(text)
    except (ValueError, ArithmeticError):
        raise InputError(
            f"alpha={alpha!r} must be a number from 0 to 1, `actions`, `features`, "
            "or an increasing range such as 0:1:0.05."
        ) from None
    if stop - start >= MAX_ALPHAS * step:
        raise InputError(f"alpha={alpha!r} must have at most {MAX_ALPHAS:,} values.")
    count = int((stop - start) / step) + 1
    return [float(start + index * step) for index in range(count)]


def parse_alpha(alpha: float | str) -> Alpha:
    """Parses a single alpha.

    Args:
        alpha: A number in [0, 1], `actions` or `features`.

    Returns:
        The number as a float, or the name in lowercase.

    Raises:
        InputError: If `alpha` is malformed, or is a range of several values.
    """
    alphas = parse_alphas(alpha)
    if len(alphas) > 1:
        raise InputError(f"alpha={alpha!r} must be a single value. `rank` accepts a range.")
    return alphas[0]


def _parse_range(text: str) -> tuple[decimal.Decimal, decimal.Decimal, decimal.Decimal]:
    """Returns start, stop and step, as decimals so that the steps add up without rounding."""
    numbers = [decimal.Decimal(part) for part in text.split(":")]
    if len(numbers) == 1:
        numbers += [numbers[0], decimal.Decimal(1)]
    start, stop, step = numbers
    if not (0 <= start <= stop <= 1 and 0 < step <= 1):
        raise ValueError(text)
    return start, stop, step
