"""Records the machine that a launch file last created, so that edits to the file cannot hide it."""

import contextlib
import hashlib
import os
from pathlib import Path

from platformdirs.unix import Unix

from jaxtransfer.cloud.bundle import ARCHIVE_NAME
from jaxtransfer.cloud.machines import Machine, make_machine
from jaxtransfer.config.launch import LaunchConfig
from jaxtransfer.errors import InputError
from jaxtransfer.storage import files


class LaunchRecord:
    """The local state directory of one launch file."""

    def __init__(self, launch_path: Path) -> None:
        self.launch_path = launch_path
        path_hash = hashlib.sha256(os.fsencode(launch_path.resolve())).hexdigest()[:16]
        # Records are in ~/.local/state on macOS too, so this does not use the platform's default.
        self.directory = Unix("jaxtransfer").user_state_path / path_hash
        self.archive_path = self.directory / ARCHIVE_NAME
        self.script_path = self.directory / "startup.sh"
        self._config_path = self.directory / "machine.json"
        self.machine: Machine | None = None
        """The recorded machine, or else that of the launch file once the file has been read."""
        if self._config_path.exists():
            config = LaunchConfig.model_validate_json(self._config_path.read_bytes())
            self.machine = make_machine(config)

    def resolve_machine(self) -> Machine:
        """Returns the recorded machine. The launch file is read only if there is none."""
        if self.machine is None:
            self.machine = make_machine(LaunchConfig.from_file(self.launch_path))
        return self.machine

    def save_machine(self, machine: Machine) -> None:
        """Records `machine`. Call it before creating any resource.

        Raises:
            InputError: A different machine is recorded, and still exists.
        """
        previous = self.machine
        if previous and previous.owner_tag != machine.owner_tag and previous.list_resources().owned:
            raise InputError(
                f"{self.launch_path} has changed, and its previous machine still exists. "
                "Revert the file to reattach, or delete that machine first."
            )
        # The job is omitted: it may not be valid JSON, and the machine does not depend on it.
        config = machine.config.model_copy(update={"train": {}, "study": None})
        files.write_json(self._config_path, config.to_dict())
        self.machine = machine

    def acquire_lock(self) -> contextlib.AbstractContextManager[None]:
        """Excludes other processes, one of which could recreate the machine that this deletes."""
        if files.is_locked(self.directory):
            raise InputError(
                f"Another process is supervising {self.launch_path}. Stop it, or use --status."
            )
        return files.lock_directory(self.directory)

    def delete_files(self) -> None:
        self._config_path.unlink(missing_ok=True)
        self.archive_path.unlink(missing_ok=True)
        self.script_path.unlink(missing_ok=True)
