"""An experiment's spec, together with the inputs that a manifest cannot hold."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxtransfer.errors import InputError
from jaxtransfer.models.run import Run
from jaxtransfer.storage.locations import get_source_name
from jaxtransfer.storage.specs import ExperimentSpec, Layout

if TYPE_CHECKING:
    from jaxtransfer.initialization.state_sampling import TargetStates
    from jaxtransfer.models.loading import Source
    from jaxtransfer.networks import Torso


@dataclasses.dataclass(frozen=True)
class ExperimentRequest:
    """What one call of `transfer` or `sweep` asks for.

    Attributes:
        spec: The runs to cross.
        layout: How the output directory is organized.
        sources: Where to find each name in `spec.sources`.
        base_directory: Sources below it are named relative to it.
        target_states: States in place of those from `probe.target`.
        code: The user's code that is already pinned, by its reference in `spec`.
    """

    spec: ExperimentSpec
    layout: Layout
    sources: Mapping[str, "Source"]
    base_directory: Path | None = None
    target_states: "TargetStates | None" = None
    code: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def torso_reference(self) -> str | None:
        """The torso that all variants have, with which the sources are loaded."""
        references = {variant.config.torso for variant in self.spec.variants}
        return references.pop() if len(references) == 1 else None

    @property
    def torso(self) -> "Torso | None":
        from jaxtransfer.models.torsos import get_torso

        return get_torso(self.torso_reference)


def get_request_name(source: "Source") -> str:
    """Returns the name in `ExperimentSpec.sources` of a path, a `Run` or a `Model`."""
    if isinstance(source, Run):
        return get_source_name(source.path)
    if isinstance(source, str | os.PathLike):
        return get_source_name(source)
    if not hasattr(source, "card"):  # Naming the class `Model` would import JAX.
        raise InputError(f"sources must be models, runs or paths, but one is {source!r}.")
    return f"{source.name}@{source.hash}"


def get_relative_name(source: str, base_directory: Path | None) -> str:
    """Returns a source's name as the study's file gives it, wherever the command is run."""
    return source.removeprefix(f"{base_directory}/") if base_directory else source
