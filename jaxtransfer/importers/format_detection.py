"""Detects a checkpoint's format from its content, because files are often renamed."""

import contextlib
import io
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from jaxtransfer.errors import InputError
from jaxtransfer.importers import base, cleanrl, dopamine, stable_baselines
from jaxtransfer.importers.base import CheckpointError, ExternalCheckpoint
from jaxtransfer.storage import damage

_TENSORFLOW_SUFFIXES = (".index", ".data-00000-of-00001")
_MIN_BYTES = 16
_ZIP_SIGNATURE = b"PK"
_PICKLE_SIGNATURE = re.compile(rb"\x80[\x02-\x0f]")  # The PROTO opcode and a protocol number.
_MSGPACK_SIGNATURE = re.compile(rb"[\x81-\x8f][\xa1-\xbf]")  # A map and its first string key.


def read_checkpoint(path: Path) -> ExternalCheckpoint:
    """Reads the online network of another library's checkpoint, without executing stored code.

    Args:
        path: The checkpoint file. For TensorFlow, any of its files or their common prefix.

    Returns:
        The layers, and the config values that the file determines.

    Raises:
        InputError: If the file is missing, corrupt or unsupported.
    """
    with _convert_errors(path):
        tensorflow_paths = _find_tensorflow_files(path)
        if tensorflow_paths:
            content_by_suffix = {file.suffix: _read_bytes(file) for file in tensorflow_paths}
            return dopamine.read_tensorflow_checkpoint(content_by_suffix)
        return _parse_checkpoint(_read_bytes(path))


def read_vec_normalize(path: Path, checkpoint: ExternalCheckpoint) -> ExternalCheckpoint:
    """Returns `checkpoint` with the input statistics of the `VecNormalize` pickle at `path`."""
    with _convert_errors(path):
        return stable_baselines.apply_vec_normalize(checkpoint, _read_bytes(path))


@contextlib.contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise InputError(f"Cannot import {path}: {error}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def _find_tensorflow_files(path: Path) -> list[Path]:
    """Returns the index and data paths if `path` refers to a TensorFlow checkpoint, else []."""
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path.name)
    if prefix == path.name and path.exists():
        return []
    paths = [path.parent / f"{prefix}{suffix}" for suffix in _TENSORFLOW_SUFFIXES]
    return paths if any(file.exists() for file in paths) else []


def _read_bytes(path: Path) -> bytes:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_file():
        raise InputError(f"{path} is not a file. Pass one checkpoint, such as dqn.zip or ckpt.199.")
    base.check_size(path.stat().st_size)
    diagnosis = damage.diagnose_download(path)
    if diagnosis:
        raise InputError(f"Cannot import {path}: {diagnosis}.")
    return path.read_bytes()


def _parse_checkpoint(content: bytes) -> ExternalCheckpoint:
    if len(content) < _MIN_BYTES:
        raise CheckpointError(damage.TRUNCATED)
    if content.startswith(_ZIP_SIGNATURE):
        return _parse_zip(content)
    if _PICKLE_SIGNATURE.match(content):
        protocol = content[1]
        if protocol > pickle.HIGHEST_PROTOCOL:
            raise base.make_version_error(f"pickle protocol {protocol}", "Python")
        return dopamine.read_jax_checkpoint(content)
    if _MSGPACK_SIGNATURE.match(content):
        return cleanrl.read_jax_checkpoint(content)
    if b'"jaxtransfer"' in content[:64]:
        raise CheckpointError("it is already a jaxtransfer model. Use it without importing it")
    raise CheckpointError(base.UNKNOWN_FORMAT)


def _parse_zip(content: bytes) -> ExternalCheckpoint:
    with base.convert_parse_errors(), zipfile.ZipFile(io.BytesIO(content)) as archive:
        base.check_size(sum(member.file_size for member in archive.infolist()))
        if archive.testzip():  # `torch.load` does not verify checksums.
            raise CheckpointError(damage.TRUNCATED)
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            return cleanrl.read_torch_checkpoint(content)
        return stable_baselines.read_archive(archive)
