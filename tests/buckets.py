"""A fake gcsfs with the semantics of an object store. Objects are files in one directory."""

import fcntl
import io
import os
import uuid
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec

BUCKET = "fake"
ROOT = "FAKE_BUCKET_DIRECTORY"
"""The environment variable that names that directory. Without it, there is no bucket."""


class FakeBucketFileSystem(fsspec.AbstractFileSystem):
    """Has no directories, append or rename. Like gcsfs, it may cache listings."""

    protocol = ("gs", "gcs")

    def _get_local_path(self, path):
        path = self._strip_protocol(path)
        if ROOT not in os.environ or path.split("/")[0] != BUCKET:
            raise FileNotFoundError(path)
        return Path(os.environ[ROOT]) / quote(path, safe="")

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        entries = {}
        if path not in self.dircache:
            for entry in os.scandir(self._get_local_path(path).parent):
                key = unquote(entry.name)
                if key.startswith(path + "/"):
                    child, slash, _ = key.removeprefix(path + "/").partition("/")
                    name = f"{path}/{child}".rstrip("/")
                    entries[name] = "directory" if slash or not child else "file"
            self.dircache[path] = entries
        if not (entries := self.dircache.get(path, entries)) and path != BUCKET:
            raise FileNotFoundError(path)
        listed = [{"name": name, "type": kind, "size": 0} for name, kind in entries.items()]
        return listed if detail else list(entries)

    def info(self, path, **_):
        name = self._strip_protocol(path)
        if generation := self._get_generation(path):
            size = self._get_local_path(path).stat().st_size
            return {"name": name, "type": "file", "size": size, "generation": str(generation)}
        self.ls(path)
        return {"name": name, "type": "directory", "size": 0}

    def _open(self, path, mode="rb", **_):
        assert mode == "rb", "Only whole objects are written."
        return io.BytesIO(self._get_local_path(path).read_bytes())

    def _get_generation(self, path):
        try:
            status = self._get_local_path(path).stat()
        except FileNotFoundError:
            return 0
        return status.st_mtime_ns + status.st_ino

    def pipe_file(self, path, value, if_generation_match=None, **_):
        if if_generation_match is None:
            return self._write_object(path, value)
        descriptor = os.open(self._get_local_path(path).parent, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if self._get_generation(path) != if_generation_match:
                raise FileExistsError(path)
            return self._write_object(path, value)
        finally:
            os.close(descriptor)

    def _write_object(self, path, value):
        upload = self._get_local_path(path).with_name(uuid.uuid4().hex)
        upload.write_bytes(value)
        upload.replace(self._get_local_path(path))
        self.dircache.clear()

    def rm_file(self, path):
        self._get_local_path(path).unlink(missing_ok=True)
        self.dircache.clear()


def register_fake_file_system():
    """Routes every gs:// path in this process to `FakeBucketFileSystem`."""
    os.environ["EPATH_USE_TF"] = "0"
    for protocol in FakeBucketFileSystem.protocol:
        fsspec.register_implementation(protocol, FakeBucketFileSystem, clobber=True)
