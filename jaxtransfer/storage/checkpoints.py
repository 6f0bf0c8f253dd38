"""Stores Orbax checkpoints, and the replay buffer's rows in chunks beside them.

The buffer can take gigabytes, and its rows never change once written. So a save appends only the
new rows, one compressed chunk at a time, and needs no second copy in memory. The Orbax checkpoint
commits them: chunks beyond the row count of the last checkpoint are ignored.
"""

import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from compression import zstd
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from jaxtransfer.errors import InputError, RunError
from jaxtransfer.storage import files

type Arrays = dict[str, np.ndarray]

_ORBAX_ITEM = "default"
_ORBAX_INDEX = "_METADATA"  # A checkpoint that has this file is complete.
_INDEX_BYTES = 1 << 20
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class _ReplayChunk(NamedTuple):
    rows: range
    envs: range | None
    """The environments of the host that wrote it, or None for all."""
    path: Path


class CheckpointStore:
    """The directories checkpoints/ and replay/ of one run."""

    def __init__(self, run_directory: Path) -> None:
        self._checkpoint_directory = run_directory.absolute() / "checkpoints"
        self._replay_directory = run_directory / "replay"

    def get_latest_steps(self) -> int:
        """Returns the agent steps of the last complete checkpoint, or 0."""
        names = (path.name for path in self._checkpoint_directory.glob("*"))
        for steps in sorted((int(name) for name in names if name.isdecimal()), reverse=True):
            if (self._get_item_path(steps) / _ORBAX_INDEX).exists():
                return steps
        return 0

    def save(self, steps: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Commits a checkpoint, and only then deletes the previous one."""
        self.remove_incomplete()
        item_path = self._get_item_path(steps)
        if files.is_local(item_path):
            _write_checkpoint(item_path, arrays)
            # Otherwise a power failure could keep the deletion below, and not this checkpoint.
            directories = (item_path, item_path.parent, self._checkpoint_directory)
            files.sync_paths(*item_path.rglob("*"), *directories)
        else:
            # Through the local disk, since Orbax would access the bucket with two more clients. The
            # index is uploaded last, since a bucket cannot rename a directory into position.
            with tempfile.TemporaryDirectory() as staging:
                _write_checkpoint(Path(staging, _ORBAX_ITEM), arrays)
                files.copy_tree(Path(staging, _ORBAX_ITEM), item_path, last_name=_ORBAX_INDEX)
        self._remove_all_except(steps)

    def remove_incomplete(self) -> None:
        """Deletes the partial checkpoints of interrupted saves."""
        self._remove_all_except(self.get_latest_steps())

    def load(self) -> Arrays:
        """Returns the arrays of the last complete checkpoint."""
        item_path = self._get_item_path(self.get_latest_steps())
        if files.is_local(item_path):
            return _read_checkpoint(item_path, item_path)
        with tempfile.TemporaryDirectory() as staging:
            files.copy_tree(item_path, Path(staging))
            return _read_checkpoint(Path(staging), item_path)

    def write_rows(self, start: int, stop: int, envs: range | None, fields: Arrays) -> None:
        """Stores the rows from `start` to `stop` of the environments `envs`, or of all."""
        content = zstd.compress(safetensors.numpy.save(fields), options=_ZSTD_OPTIONS)
        suffix = f".envs-{envs.start}-{envs.stop}" if envs else ""
        name = f"{start:012d}-{stop:012d}{suffix}.zst"
        files.write_atomically(self._replay_directory / name, content)

    def read_rows(self, start: int, stop: int, envs: range) -> Iterator[tuple[int, Arrays]]:
        """Yields the rows of `envs` from `start` to `stop`, as chunks with their first row's index.

        Any number of hosts may have written them.
        """
        for rows, chunks in itertools.groupby(self._list_chunks(), lambda chunk: chunk.rows):
            if start not in rows or rows.stop > stop:
                continue
            fields = _read_env_columns(list(chunks), envs)
            if not fields:
                break
            yield start, {name: field[start - rows.start :] for name, field in fields.items()}
            start = rows.stop
        if start < stop:
            raise InputError(
                f"{self._replay_directory} lacks the chunk with row {start}: it cannot resume."
            )

    def keep_rows(self, start: int, stop: int) -> None:
        """Deletes the chunks that have no row from `start` to `stop`, and any partial file."""
        for rows, _, path in self._list_chunks():
            if rows.stop <= start or rows.start >= stop:
                path.unlink()
        for path in list(self._replay_directory.glob(f"*{files.PARTIAL}")):
            path.unlink()

    def _get_item_path(self, steps: int) -> Path:
        return self._checkpoint_directory / str(steps) / _ORBAX_ITEM

    def _remove_all_except(self, steps: int) -> None:
        for directory in list(self._checkpoint_directory.glob("[0-9]*")):
            if directory.name != str(steps):
                files.remove_tree(directory)

    def _list_chunks(self) -> Iterator[_ReplayChunk]:
        for path in sorted(self._replay_directory.glob("*.zst")):
            if match := re.fullmatch(r"(\d+)-(\d+)(?:\.envs-(\d+)-(\d+))?\.zst", path.name):
                envs = range(int(match[3]), int(match[4])) if match[3] else None
                yield _ReplayChunk(range(int(match[1]), int(match[2])), envs, path)


def _read_env_columns(chunks: list[_ReplayChunk], envs: range) -> Arrays | None:
    """Returns the columns `envs` of chunks with the same rows, or None if one is missing."""
    parts = []
    next_env = envs.start
    for chunk in sorted(chunks, key=lambda chunk: chunk.envs.start if chunk.envs else 0):
        chunk_envs = chunk.envs or range(envs.stop)
        if next_env not in chunk_envs or next_env not in envs:
            continue
        try:
            fields = safetensors.numpy.load(zstd.decompress(chunk.path.read_bytes()))
        except zstd.ZstdError:
            raise InputError(f"The replay chunk {chunk.path} is damaged.") from None
        columns = slice(next_env - chunk_envs.start, envs.stop - chunk_envs.start)
        parts.append({name: field[:, columns] for name, field in fields.items()})
        next_env = chunk_envs.stop
    if next_env < envs.stop:
        return None
    return {name: np.concatenate([part[name] for part in parts], axis=1) for name in parts[0]}


def _make_orbax_checkpointer() -> ocp.Checkpointer:
    """Returns a checkpointer that waits for no other host."""
    host_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(
        primary_host=host_index, active_processes={host_index}
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _write_checkpoint(directory: Path, arrays: Mapping[str, np.ndarray]) -> None:
    try:
        with files.wrap_write_errors(directory), _make_orbax_checkpointer() as checkpointer:
            _check_disk_space(directory.parent, sum(array.nbytes for array in arrays.values()))
            checkpointer.save(directory, args=ocp.args.PyTreeSave(dict(arrays)))
    except ValueError as error:  # TensorStore raises this for every failure, also a full disk.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        cause = os.strerror(int(code[1])) if code else error
        raise RunError(f"Cannot write {directory}: {cause}.") from error


def _check_disk_space(directory: Path, size_bytes: int) -> None:
    """Fails on a full disk before Orbax does, whose threads would each print a traceback."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        file.write(bytes(size_bytes + _INDEX_BYTES))


def _read_checkpoint(local_path: Path, original_path: Path) -> Arrays:
    try:
        with _make_orbax_checkpointer() as checkpointer:
            return dict(checkpointer.restore(local_path, args=ocp.args.PyTreeRestore()))
    except Exception as error:  # Orbax raises many types, including `Exception` itself.
        raise InputError(f"The checkpoint {original_path.parent} is damaged.") from error
