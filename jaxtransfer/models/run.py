"""A run's directory together with its model."""

import dataclasses
from typing import TYPE_CHECKING

from jaxtransfer.errors import InputError
from jaxtransfer.storage import files
from jaxtransfer.storage.run import MODEL, STATUS, RunDirectory, is_run

if TYPE_CHECKING:  # Reading a run's metrics does not import JAX.
    from jaxtransfer.models.model import Model
    from jaxtransfer.networks import Torso


@dataclasses.dataclass(frozen=True, repr=False)
class Run(RunDirectory):
    """A view of a run. It reads the files on each access, so it works on a live run."""

    torso: "Torso | str | None" = None

    @property
    def model(self) -> "Model":
        """The weights at the last checkpoint."""
        from jaxtransfer.models.deserialization import read_model

        return read_model(self.path / MODEL, str(self.path), self.torso)


def load_run(path: files.PathLike, torso: "Torso | str | None" = None) -> Run:
    """Opens a run's directory, finished or not."""
    directory = files.as_path(path)
    if not is_run(directory):
        raise InputError(f"{directory} is not a run: it has no {STATUS}.")
    return Run(directory, torso)
