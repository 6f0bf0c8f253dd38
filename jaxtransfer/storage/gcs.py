"""Cloud Storage: paths with the methods of local ones, and a lease in place of a file lock.

A bucket writes an object atomically, and every reader sees it at once. It cannot append, rename a
directory, or detect that a writer has died.
"""

import contextlib
import errno
import fnmatch
import io
import json
import os
import threading
import time
import types
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import fsspec
from etils.epath import gpath

from jaxtransfer.errors import InputError, RunError

LEASE_SECONDS = 60.0
"""A lease expires if it is not renewed for this long."""

_POLLS_PER_LEASE = 30
_RENEWALS_PER_LEASE = 6

_held_leases: set["Lease"] = set()


class BucketPath(gpath.PosixGPath):  # type: ignore[misc]
    """An `etils.epath` path that behaves like `pathlib`'s, and writes only under a valid lease.

    Each failed request raises an `OSError` that names the path.
    """

    def resolve(self, strict: bool = False) -> Self:
        return self

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, since directories are only prefixes. gcsfs would create a bucket."""

    def stat(self) -> Any:
        with _open_filesystem(self) as filesystem:
            return types.SimpleNamespace(st_size=filesystem.info(str(self))["size"])

    def exists(self) -> bool:
        return self._get_type() is not None

    def is_dir(self) -> bool:
        return self._get_type() == "directory"

    def is_file(self) -> bool:
        return self._get_type() == "file"

    def iterdir(self) -> Iterator[Self]:
        """Yields nothing for a file or a missing directory."""
        names = []
        with contextlib.suppress(FileNotFoundError), _open_filesystem(self) as filesystem:
            names = filesystem.ls(str(self), detail=False)
        # A file lists itself, and so does a directory that was made in Google's console.
        paths = (type(self)(f"gs://{name}") for name in names)
        return (path for path in paths if path != self)

    def glob(self, pattern: str) -> Iterator[Self]:
        """Lists one level at a time. gcsfs's glob lists every object below the directory."""
        name_pattern, _, remainder = pattern.partition("/")
        for child in self.iterdir():
            if fnmatch.fnmatchcase(child.name, name_pattern):
                yield from child.glob(remainder) if remainder else [child]

    def open(self, mode: str = "r") -> io.BytesIO:
        assert mode == "rb", "An object is written whole, by `write_bytes`."
        return io.BytesIO(self.read_bytes())

    def read_bytes(self) -> bytes:
        with _open_filesystem(self) as filesystem:
            # One request. An open file asks for the size first, and the object may then change.
            return filesystem.cat_file(str(self))

    def read_text(self, encoding: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8")

    def write_bytes(self, data: bytes) -> int:
        self._check_leases()
        with _open_filesystem(self) as filesystem:
            # An open file would commit its first part if an exception closed it.
            filesystem.pipe_file(str(self), data)
        return len(data)

    def unlink(self, missing_ok: bool = False) -> None:
        self._check_leases()
        with _ignore_missing(missing_ok), _open_filesystem(self) as filesystem:
            filesystem.rm_file(str(self))

    def rmtree(self, missing_ok: bool = False) -> None:
        self._check_leases()
        with _ignore_missing(missing_ok), _open_filesystem(self) as filesystem:
            filesystem.rm(str(self), recursive=True)

    def _get_type(self) -> str | None:
        with contextlib.suppress(FileNotFoundError), _open_filesystem(self) as filesystem:
            return filesystem.info(str(self))["type"]
        return None

    def _check_leases(self) -> None:
        for lease in tuple(_held_leases):
            if lease.path.parent in self.parents:
                lease.renew_if_due()


@contextlib.contextmanager
def _open_filesystem(path: BucketPath) -> Iterator[fsspec.AbstractFileSystem]:
    """Yields gcsfs, and turns its errors and those of its HTTP client into `OSError`s on `path`."""
    try:
        # gcsfs would cache each listing indefinitely, and never see what other machines write.
        # In a zonal bucket, it would also leave each object unfinalized.
        yield fsspec.filesystem("gcs", use_listings_cache=False, finalize_on_close=True)
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path)) from None
    except Exception as error:
        raise OSError(errno.EIO, str(error) or type(error).__name__, str(path)) from error


def _ignore_missing(missing_ok: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.suppress(FileNotFoundError) if missing_ok else contextlib.nullcontext()


def check_reachable(path: BucketPath) -> None:
    """Raises an `InputError` if the bucket of `path` cannot be listed."""
    bucket = BucketPath(*path.parts[:3])
    try:
        with _open_filesystem(bucket) as filesystem:
            # For a role that sees only objects, an empty bucket does not exist either.
            if not filesystem.exists(str(bucket)):
                filesystem.ls(str(bucket))
    except OSError as error:
        raise InputError(
            f"Cannot reach {bucket}: {error.strerror}. "
            "Check its name, and log in with `gcloud auth application-default login`."
        ) from None


class _Claim(NamedTuple):
    """One version of a lease's object."""

    generation: int = 0
    """0 if the object does not exist, as in a precondition."""
    owner_id: str | None = None
    renewal_time: float = 0.0

    @property
    def is_valid(self) -> bool:
        return abs(time.time() - self.renewal_time) < LEASE_SECONDS


class Lease:
    """A lock on a directory. The object at `path` names its owner, who renews it periodically.

    Every write has the precondition that the object still has the generation that was read, so
    one of several concurrent claims succeeds. An owner whose lease has expired and been taken
    notices at its next renewal, which precedes any write if it is overdue, and then writes nothing.
    """

    def __init__(self, path: BucketPath) -> None:
        self.path = path
        self._owner_id = uuid.uuid4().hex
        self._renewal_time = 0.0
        self._renewal_lock = threading.Lock()

    def is_held(self) -> bool:
        return self._read_claim().is_valid

    def acquire(self) -> bool:
        """Waits until the current lease is renewed or expires. Returns whether it was acquired."""
        first_claim = self._read_claim()
        claim = first_claim
        while claim.is_valid:
            if claim != first_claim:
                return False
            time.sleep(LEASE_SECONDS / _POLLS_PER_LEASE)
            claim = self._read_claim()
        return self._replace_claim(claim)

    @contextlib.contextmanager
    def keep_alive(self) -> Iterator[None]:
        """Renews an acquired lease in the background, and releases it at the end."""
        is_released = threading.Event()

        def renew_periodically() -> None:
            while not is_released.wait(LEASE_SECONDS / _POLLS_PER_LEASE):
                with contextlib.suppress(Exception):  # The next write retries, and raises.
                    self.renew_if_due()

        thread = threading.Thread(target=renew_periodically, daemon=True)
        _held_leases.add(self)
        thread.start()
        try:
            yield
        finally:
            is_released.set()
            thread.join()
            _held_leases.remove(self)
            with contextlib.suppress(OSError):  # It would expire anyway.
                claim = self._read_claim()
                if claim.owner_id == self._owner_id:
                    self._write_object({}, claim.generation)  # gcsfs has no conditional deletion.

    def renew_if_due(self) -> None:
        with self._renewal_lock:
            # The wall clock, since a monotonic one stops while the machine is suspended.
            if time.time() - self._renewal_time > LEASE_SECONDS / _RENEWALS_PER_LEASE:
                claim = self._read_claim()
                if not (claim.owner_id == self._owner_id and self._replace_claim(claim)):
                    raise RunError(f"Another process has taken over {self.path.parent}.")

    def _replace_claim(self, claim: _Claim) -> bool:
        """Returns whether this process owns the lease after an attempt to overwrite `claim`."""
        now = time.time()
        self._write_object({"owner": self._owner_id, "renewed": now}, claim.generation)
        # If a response is lost, gcsfs's retry fails the precondition although the write succeeded.
        if self._read_claim().owner_id != self._owner_id:
            return False
        self._renewal_time = now
        return True

    def _write_object(self, fields: dict[str, Any], generation: int) -> None:
        """Does nothing unless the object has `generation`."""
        content = json.dumps(fields).encode()
        try:
            with _open_filesystem(self.path) as filesystem:
                filesystem.pipe_file(str(self.path), content, if_generation_match=generation)
        except OSError:
            if self._read_claim().generation == generation:  # The precondition held.
                raise

    def _read_claim(self) -> _Claim:
        """Reads the generation first. If the content is newer, a write's precondition fails."""
        try:
            with _open_filesystem(self.path) as filesystem:
                generation = int(filesystem.info(str(self.path))["generation"])
            # The lock of a run that was copied from a disk is an empty file.
            fields = json.loads(self.path.read_bytes() or "{}")
        except FileNotFoundError:
            return _Claim()
        return _Claim(generation, fields.get("owner"), fields.get("renewed", 0.0))
