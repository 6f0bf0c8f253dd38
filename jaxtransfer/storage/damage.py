"""Diagnoses damaged files of weights, in our own format and in others."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxtransfer.errors import InputError, join_phrases

TRUNCATED = "it is truncated or damaged. Copy it again"


def diagnose_download(path: Path) -> str | None:
    """Returns what the file is and a hint, if it is the result of a failed download."""
    with path.open("rb") as file:
        start = file.read(512).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Fetch the file with `git lfs pull`"
    if start.startswith((b"<!doctype", b"<html")):
        return "it is an HTML page. Download the raw file"
    if start.startswith(b"<?xml"):
        return "it is XML, as a bucket's error message is. Check the URL, and download it again"
    return None


def check_finite(name: str | Path, leaves: Mapping[str, np.ndarray]) -> None:
    """Raises an `InputError` that names the `leaves` with a NaN or an infinity."""
    if paths := [path for path, leaf in leaves.items() if not np.isfinite(leaf).all()]:
        raise InputError(
            f"{name} has weights that are not finite, in {join_phrases(paths)}. "
            "Its run diverged: use an earlier checkpoint."
        )
