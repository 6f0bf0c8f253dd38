"""Builds, while an experiment is planned, the grafts that a worker process could not."""

from collections.abc import Callable, Sequence
from pathlib import Path

from jaxtransfer.config import games
from jaxtransfer.errors import InputError
from jaxtransfer.experiments.identity import InputHasher
from jaxtransfer.experiments.source_store import SourceStore
from jaxtransfer.initialization.pipeline import build_graft
from jaxtransfer.initialization.state_sampling import TargetStates
from jaxtransfer.storage.model_file import read_model_metadata
from jaxtransfer.storage.specs import RunSpec


def prepare_grafts(
    directory: Path,
    runs: Sequence[RunSpec],
    is_run_stored: Callable[[RunSpec], bool],
    source_store: SourceStore,
    hasher: InputHasher,
    target_states: TargetStates | None,
    unrecorded_score: str | None,
) -> dict[str, bytes]:
    """Checks that each missing graft can be built, and builds those that a worker cannot.

    A worker process cannot be given states that are in memory, and lacks the Gymnasium
    environments that this process has registered.

    Args:
        directory: The experiment's directory.
        runs: The planned runs.
        is_run_stored: Whether the directory's manifest already has a run.
        source_store: Loads the runs' sources.
        hasher: Checks that `probe.target` exists.
        target_states: States in place of those from `probe.target`.
        unrecorded_score: The requested score function, if the directory has format 1, which did
            not record one. The stored grafts are then built again, and must have the same units.

    Returns:
        The files of the grafts that were built, by relative path.
    """
    grafts = {}
    for run in runs:
        arm = run.arm
        if not arm.sources:
            continue
        is_stored = is_run_stored(run)
        path = directory / run.initial_model
        if is_stored and not unrecorded_score and path.exists():
            continue
        sources = list(map(source_store.load_model, arm.sources, arm.source_hashes))
        hasher.check_inputs_exist(run.config)
        needs_registry = any(source.game.startswith(games.GYMNASIUM_PREFIX) for source in sources)
        if target_states is None and not (needs_registry or unrecorded_score):
            continue
        model, _ = build_graft(run.config, sources, arm.mixing_weights, target_states)
        stored_metadata = read_model_metadata(path) if is_stored else None
        if stored_metadata and stored_metadata["plan"] != model.card.to_dict()["plan"]:
            raise InputError(
                f"graft.score={run.config.graft.score} selects other units than those in "
                f"{path}. Use the same function, or another output directory."
            )
        grafts[run.initial_model] = model.to_bytes()
    return grafts
