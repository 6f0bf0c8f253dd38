import fcntl
import threading

import pytest

from jaxtransfer.errors import InputError
from jaxtransfer.storage import files


def test_lock_is_exclusive_and_is_locked_writes_nothing(tmp_path):
    assert not files.is_locked(tmp_path / "run")
    assert not files.is_locked(tmp_path)
    assert not list(tmp_path.iterdir())
    with files.lock_directory(tmp_path / "run"):
        with (
            pytest.raises(InputError, match="Another process"),
            files.lock_directory(tmp_path / "run"),
        ):
            pass
        assert files.is_locked(tmp_path / "run")
    assert not files.is_locked(tmp_path / "run")


def test_is_locked_does_not_block_lock_directory(tmp_path):
    reader = (tmp_path / files.LOCK).open("w+b")
    fcntl.flock(reader, fcntl.LOCK_SH)
    threading.Timer(0.05, reader.close).start()
    with files.lock_directory(tmp_path):
        assert files.is_locked(tmp_path)
