"""The model file: safetensors, with one JSON object as metadata. Nothing here imports JAX."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxtransfer.errors import InputError
from jaxtransfer.storage import damage, files

FORMAT_VERSION = 2

TEACHER_KEY = "teacher"
"""The key of a kickstarting teacher's metadata, and the prefix of its tensors."""

# There is one entry, since safetensors writes several in an order that varies.
_METADATA_KEY = "jaxtransfer"
_LENGTH_BYTES = 8
_HEADER_START = b'{"'


def serialize_model(metadata: Mapping[str, Any], leaves: Mapping[str, Any]) -> bytes:
    tensors = {path: np.ascontiguousarray(leaf) for path, leaf in leaves.items()}
    text = json.dumps({"format_version": FORMAT_VERSION, **metadata})
    return safetensors.numpy.save(tensors, {_METADATA_KEY: text})


def read_model_file(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the metadata, and the tensors by path. Raises `InputError` for an invalid file."""
    try:
        with _open_safetensors(path) as file:
            metadata = json.loads(file.metadata()[_METADATA_KEY])
            version = int(metadata.pop("format_version"))
            names = file.keys()
            leaves = {name: file.get_tensor(name) for name in names}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    except safetensors.SafetensorError:
        raise InputError(f"{path} is not a model: {_diagnose_file(path)}.") from None
    except (KeyError, ValueError, TypeError, AttributeError):
        raise InputError(f"{path} is a safetensors file, but not a jaxtransfer model.") from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has the newer format_version={version}. Upgrade jaxtransfer to open it."
        )
    return metadata, leaves


def read_model_metadata(path: Path) -> dict[str, Any] | None:
    """Returns the metadata alone, or None if `path` is missing, truncated or not a model."""
    try:
        with _open_safetensors(path) as file:
            return json.loads(file.metadata()[_METADATA_KEY])
    except (OSError, safetensors.SafetensorError, KeyError, ValueError, TypeError):
        return None


def is_trained(metadata: Mapping[str, Any]) -> bool:
    """Returns whether a model has trained on its game, as opposed to holding initial weights.

    An imported agent may have no step count. It has a parent, and neither a plan nor an edit.
    """
    is_imported = metadata.get("parents") and not (metadata.get("plan") or metadata.get("edited"))
    return bool(metadata.get("steps") or is_imported)


@contextlib.contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    """safetensors maps a local file into memory, so one in a bucket is downloaded first."""
    with contextlib.ExitStack() as stack:
        local_path = path
        if not files.is_local(path):
            local_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
            local_path.write_bytes(path.read_bytes())
        yield stack.enter_context(safetensors.safe_open(local_path, "numpy"))


def _diagnose_file(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(_LENGTH_BYTES + len(_HEADER_START))
    if start[_LENGTH_BYTES:] == _HEADER_START:
        return damage.TRUNCATED
    return damage.diagnose_download(path) or (
        "give a .safetensors file that jaxtransfer wrote, a run directory, or zoo:GAME. "
        "`jaxtransfer import` converts other libraries' files"
    )
