"""Files on a disk or in a bucket. Writes are atomic, so no reader or crash finds a partial one."""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any, cast

from jaxtransfer.errors import InputError, RunError
from jaxtransfer.storage import gcs

type PathLike = str | os.PathLike[str]

PARTIAL = ".partial"
"""The suffix of a file that is being written."""

LOCK = ".lock"


def as_path(path: PathLike) -> Path:
    """Returns a local path, or for `gs://` a path with the same methods. It opens nothing."""
    text = os.fspath(path)
    if re.fullmatch(r"gs://\w[\w.-]*(/[^][*?#]*)?", text) and ".." not in text.split("/"):
        return cast(Path, gcs.BucketPath(text))
    if text.startswith("gs:/"):  # `Path` collapses the two slashes to one.
        raise InputError(f"{text} must be gs://BUCKET/DIRECTORY, with none of * ? # [ ] or `..`.")
    if "://" in text:
        raise InputError(f"{text} is not a local path or on gs://. Mount it, or copy the files.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's method raises on an unknown user)


def is_local(path: Path) -> bool:
    return not isinstance(path, gcs.BucketPath)


def is_recording(path: PathLike) -> bool:
    """Returns whether `path` names recorded frames, as opposed to a model."""
    return os.fspath(path).lower().endswith(".npy")


def check_writable(path: Path) -> None:
    """Raises an `InputError` if `path` cannot be created, so that a command can fail early."""
    if isinstance(path, gcs.BucketPath):
        gcs.check_reachable(path)
        return
    ancestor = next(parent for parent in (*path.absolute().parents, path) if parent.exists())
    if not ancestor.is_dir():
        raise InputError(f"Cannot create {path}: {ancestor} is a file.")
    if not os.access(path if path.is_dir() else ancestor, os.W_OK):
        raise InputError(f"Cannot write to {path}: permission denied.")


def check_output_file(name: str, path: Path) -> None:
    """Raises an `InputError` unless `path`, the value of the parameter `name`, can be a file."""
    check_writable(path)
    if path.is_dir():
        raise InputError(f"{name}={path} is a directory. Pass the path of the file to write.")


def check_no_overwrite(name: str, path: Path, content: bytes) -> None:
    """Raises an `InputError` if `path`, the value of the parameter `name`, has other content."""
    if path.exists() and path.read_bytes() != content:
        raise InputError(
            f"{name}={path} already exists with different content. Remove it, or pass another path."
        )


def check_output_directory(directory: Path, marker: str, kind: str) -> None:
    """Raises an `InputError` unless `directory` is new, is empty, or holds the file `marker`."""
    check_writable(directory)
    if directory.is_file():
        raise InputError(f"{directory} is a file. Name a directory for the {kind}.")
    ignored_prefixes = (".", f"{marker}{PARTIAL}")
    has_files = any(not file.name.startswith(ignored_prefixes) for file in directory.glob("*"))
    if has_files and not (directory / marker).exists():
        raise InputError(
            f"{directory} holds other files and no {kind}. Name a new or empty directory."
        )


@contextlib.contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Turns an `OSError` into a `RunError` that names `path`. A full disk's error does not."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_atomically(path: Path, content: bytes | str) -> None:
    content = content.encode() if isinstance(content, str) else content
    with wrap_write_errors(path):
        if not is_local(path):
            path.write_bytes(content)
            return
        partial_path = path.with_name(path.name + PARTIAL)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial_path.write_bytes(content)
            sync_paths(partial_path)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


def sync_paths(*paths: Path) -> None:
    """Calls `fsync` on local files and directories."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_tree(directory: Path) -> None:
    if isinstance(directory, gcs.BucketPath):
        directory.rmtree()
    else:
        shutil.rmtree(directory)


def copy_tree(source: Path, target: Path, last_name: str = "") -> None:
    """Copies a file or a directory, also to or from a bucket. A file `last_name` is copied last."""
    if not source.is_dir():
        write_atomically(target, source.read_bytes())
        return
    for child in sorted(source.iterdir(), key=lambda path: path.name == last_name):
        copy_tree(child, target / child.name)


def move_path(source: Path, target: Path) -> None:
    """Moves a file or a directory. A bucket cannot rename, so there it copies and then deletes."""
    if is_local(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
        return
    copy_tree(source, target)
    if source.is_dir():
        remove_tree(source)
    else:
        source.unlink()


def list_names(directory: Path) -> set[str]:
    """Returns the names in `directory`, if it exists. In a bucket this is one request."""
    return {path.name for path in directory.iterdir()} if directory.exists() else set()


def find_existing(directory: Path, relative_paths: Collection[str]) -> set[str]:
    """Returns those of the paths that exist, with one listing for each of their parents."""
    parents = {path.rpartition("/")[0] for path in relative_paths}
    listed = {f"{parent}/{name}" for parent in parents for name in list_names(directory / parent)}
    return listed.intersection(relative_paths)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json_marker(path: Path) -> dict[str, Any]:
    """Reads the JSON file that marks an output directory, and rejects another program's."""
    try:
        table = json.loads(path.read_bytes())
    except ValueError:
        table = None
    if not (isinstance(table, dict) and "first_budget_steps" in table):
        raise InputError(f"{path} is damaged, or is not from jaxtransfer. Name another directory.")
    return table


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Creates and locks `directory`. The lock of a process that dies is released automatically.

    Raises:
        InputError: If a live process holds the lock.
    """
    locked_error = InputError(f"Another process is working in {directory}. Stop it, or wait.")
    if isinstance(directory, gcs.BucketPath):
        lease = gcs.Lease(directory / LOCK)
        if not lease.acquire():
            raise locked_error
        with lease.keep_alive():
            yield
        return
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / LOCK).open("ab") as file:
        while not _try_lock(file, fcntl.LOCK_EX):
            if is_locked(directory):  # Otherwise only the shared lock of `is_locked` was held.
                raise locked_error
        yield


def is_locked(directory: Path) -> bool:
    """Returns whether a live process has locked `directory`. It writes and blocks nothing."""
    if isinstance(directory, gcs.BucketPath):
        return gcs.Lease(directory / LOCK).is_held()
    if not (directory / LOCK).exists():
        return False
    with (directory / LOCK).open("rb") as file:
        return not _try_lock(file, fcntl.LOCK_SH)


def _try_lock(file: IO[bytes], operation: int) -> bool:
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
