"""Trains a batch of an experiment's runs from their specs. Every executor ends up here."""

import math
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pydantic

from jaxtransfer.errors import InputError, Interrupted, RunError
from jaxtransfer.executors.base import Command
from jaxtransfer.experiments.code_transport import load_worker_code
from jaxtransfer.models.run import Run
from jaxtransfer.runtime.accelerators import check_platform
from jaxtransfer.runtime.process_setup import configure_process
from jaxtransfer.storage import files
from jaxtransfer.storage.manifests import find_layout
from jaxtransfer.storage.run import RunOrigin
from jaxtransfer.storage.specs import RunSpec, get_source_file

if TYPE_CHECKING:
    from jaxtransfer.models.model import Model
    from jaxtransfer.networks import Torso
    from jaxtransfer.training.trainer import Trainer


class WorkerRequest(pydantic.BaseModel):
    specs: list[RunSpec]
    code: str = ""
    """From `serialize_worker_code`. A worker imports nothing that `specs` name."""


BATCH = pydantic.TypeAdapter(WorkerRequest)


def make_worker_command(directory: Path, specs: Sequence[RunSpec], code: str = "") -> Command:
    """Returns the command that trains `specs`. Its last argument is their `WorkerRequest`."""
    request = WorkerRequest(specs=list(specs), code=code)
    payload = request.model_dump_json(exclude={"specs": {"__all__": {"arm": {"alphas"}}}})
    return [sys.executable, "-m", "jaxtransfer", "worker", str(directory.resolve()), payload]


def train_batch(
    directory: Path,
    request: WorkerRequest,
    torso: "Torso | None" = None,
    on_row: Callable[[], object] = lambda: None,
) -> None:
    """Trains runs at the same time. A run that fails gets its failure file, and stops no other.

    Args:
        directory: The experiment's directory.
        request: The runs, and the user's code unless this process has pinned it.
        torso: The Flax module of sources with a custom torso, unless `request.code` has it.
        on_row: Called whenever a run has logged a row.

    Raises:
        InputError: `hardware.runs_per_process` runs do not fit in memory.
        Interrupted: After a stop request, once every run is saved.
    """
    if not find_layout(directory):
        raise InputError(
            f"This machine does not see {directory}. Name a directory that all workers can reach."
        )
    configure_process()  # Before JAX starts its threads.
    check_platform()

    from jaxtransfer.models.torsos import get_torso
    from jaxtransfer.training.session import train_runs

    if request.code:
        torso = get_torso(load_worker_code(request.code))
    specs_by_trainer: dict[Trainer, RunSpec] = {}
    for spec in request.specs:
        try:
            run_torso = get_torso(spec.config.torso) or torso
            specs_by_trainer[_build_trainer(directory, spec, run_torso)] = spec
        except Exception as error:
            _record_failure(directory, spec, error)
    interruptions = []

    def handle_error(trainer: "Trainer", error: BaseException) -> None:
        if isinstance(error, Interrupted):
            interruptions.append(error)
        else:
            _record_failure(directory, specs_by_trainer[trainer], error)

    for trainers in _split_by_memory(list(specs_by_trainer)):
        train_runs(trainers, lambda *_: on_row(), handle_error)
        if interruptions:
            raise interruptions[0]


def _build_trainer(directory: Path, spec: RunSpec, torso: "Torso | None") -> "Trainer":
    from jaxtransfer.initialization.initial_model import initialize_from_model, initialize_randomly
    from jaxtransfer.training.trainer import Trainer

    if spec.arm.sources:
        graft = _load_initial_model(directory, spec, torso)
        # The planner has checked the graft's score, which format 1 did not record.
        config = spec.config.without_explicit_keys(["graft.score"])
        config, model, init_hash = initialize_from_model(config, graft)
    else:
        own_torso = torso if spec.config.network.is_custom else None
        config, model, init_hash = initialize_randomly(spec.config, own_torso)
    run = Run(directory / spec.directory, model.torso)
    return Trainer(config, run, model, RunOrigin(init=init_hash))


def _split_by_memory(trainers: list["Trainer"]) -> list[list["Trainer"]]:
    """Returns groups that each fit in memory. An explicit `runs_per_process` is never split."""
    from jaxtransfer.training.resources import count_runs_in_memory

    if not trainers:
        return []
    is_explicit = any(trainer.config.hardware.runs_per_process for trainer in trainers)
    required_count = len(trainers) if is_explicit else 1
    distinct_trainers = {trainer.blueprint.stack_key: trainer for trainer in trainers}
    max_count = min(
        count_runs_in_memory(trainer.compiled, trainer.initial_model, required_count)
        for trainer in distinct_trainers.values()
    )
    group_count = math.ceil(len(trainers) / max_count)
    group_size = math.ceil(len(trainers) / group_count)
    return [trainers[start : start + group_size] for start in range(0, len(trainers), group_size)]


def _record_failure(directory: Path, spec: RunSpec, error: BaseException) -> None:
    if isinstance(error, InputError) and files.is_locked(directory / spec.directory):
        return  # Another process is training the run.
    text = f"Error: {error}\n"
    if not isinstance(error, InputError | RunError | OSError):
        text = "".join(traceback.format_exception(error))
    files.write_atomically(directory / spec.failure_file, text)


def _load_initial_model(directory: Path, spec: RunSpec, torso: "Torso | None") -> "Model":
    """Other hardware may round a graft differently, so it is built once and then stored."""
    from jaxtransfer.initialization.pipeline import build_graft
    from jaxtransfer.models.loading import load_model

    path = directory / spec.initial_model
    if not path.exists():
        sources = [
            load_model(directory / get_source_file(model_hash), torso).with_name(name)
            for name, model_hash in zip(spec.arm.sources, spec.arm.source_hashes, strict=True)
        ]
        build_graft(spec.config, sources, spec.arm.mixing_weights).model.save(path)
    return load_model(path, torso)
