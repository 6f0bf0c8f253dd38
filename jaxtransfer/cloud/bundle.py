"""The archive that each worker receives: a wheel, the shell scripts, and the job's inputs."""

import dataclasses
import functools
import hashlib
import io
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxtransfer.cloud import distribution

JOB_DIRECTORY = "jaxtransfer-job"
"""The archive's top-level directory, which is extracted into a worker's home directory."""
ARCHIVE_NAME = f"{JOB_DIRECTORY}.tar"
DIGEST_FILE = "digest"
MODULE_DIRECTORY = "modules"
"""Holds the user's own code, and is on the job's `PYTHONPATH`."""

_SETUP_SCRIPT = Path(__file__).with_name("setup.sh")
_PREFLIGHT_SCRIPT = Path(__file__).with_name("preflight.sh")
_WORKER_SCRIPT = Path(__file__).with_name("worker.sh")


@dataclasses.dataclass(frozen=True)
class CloudJob:
    """A `jaxtransfer` command without its `--out`, and the files that it reads."""

    arguments: Sequence[str]
    inputs: Mapping[str, bytes]
    """File contents, by path relative to `JOB_DIRECTORY`."""
    extras: Sequence[str] = ("tpu",)
    """The extras of jaxtransfer to install."""
    requirements: Sequence[str] = ()
    """The names of the other packages to install."""

    @property
    def is_single_run(self) -> bool:
        return self.arguments[0] == "train"

    @functools.cached_property
    def digest(self) -> str:
        """The job's hash. It excludes the code, so that an edited checkout can still reattach."""
        input_hashes = sorted(
            (name, hashlib.sha256(content).digest()) for name, content in self.inputs.items()
        )
        return hashlib.sha256(repr((list(self.arguments), input_hashes)).encode()).hexdigest()[:16]


def write_archive(job: CloudJob, path: Path) -> None:
    constraints = distribution.list_constraints(job.extras, job.requirements)
    contents = {
        distribution.get_wheel_name(): distribution.build_wheel(),
        "constraints.txt": "".join(f"{constraint}\n" for constraint in constraints).encode(),
        _PREFLIGHT_SCRIPT.name: _PREFLIGHT_SCRIPT.read_bytes(),
        _SETUP_SCRIPT.name: _SETUP_SCRIPT.read_bytes(),
        _WORKER_SCRIPT.name: _WORKER_SCRIPT.read_bytes(),
        **job.inputs,
        DIGEST_FILE: job.digest.encode(),  # Last, so that it marks a complete extraction.
    }
    with tarfile.open(path, "w") as archive:
        for name, content in contents.items():
            entry = tarfile.TarInfo(f"{JOB_DIRECTORY}/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
