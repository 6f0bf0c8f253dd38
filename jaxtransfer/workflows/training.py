"""Trains one model."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from jaxtransfer.agents.user_optimizer import describe_unused_settings
from jaxtransfer.config import Config
from jaxtransfer.config.code_identity import check_same_code, pin_config
from jaxtransfer.config.user_code import map_keywords
from jaxtransfer.errors import InputError
from jaxtransfer.experiments.row_forwarding import RowCallback, resolve_callback
from jaxtransfer.initialization.architecture import check_torso_is_used
from jaxtransfer.initialization.initial_model import initialize_from_model, initialize_randomly
from jaxtransfer.models.deserialization import read_model
from jaxtransfer.models.loading import Source, load_model
from jaxtransfer.models.model import Model
from jaxtransfer.models.run import Run
from jaxtransfer.models.torsos import get_torso, with_torso
from jaxtransfer.networks import Torso
from jaxtransfer.runtime.accelerators import check_platform
from jaxtransfer.runtime.process_setup import configure_process
from jaxtransfer.storage import files
from jaxtransfer.storage.locations import get_source_name
from jaxtransfer.storage.run import INITIAL_MODEL, STATUS, Row, RunOrigin
from jaxtransfer.training import distributed
from jaxtransfer.training.builder import check_user_code
from jaxtransfer.training.configuration import as_config, merge_stored_config, read_requested_config
from jaxtransfer.training.progress import open_display
from jaxtransfer.training.resources import count_runs_in_memory, estimate_resources
from jaxtransfer.training.session import train_runs
from jaxtransfer.training.trainer import Trainer

_logger = logging.getLogger(__name__)


def train(
    config: str | Config,
    out: files.PathLike,
    *,
    init: Source | None = None,
    label: str | None = None,
    optimizer: Any = None,
    loss_fn: Callable[..., Any] | str | None = None,
    torso: Torso | str | None = None,
    progress: bool = True,
    callback: RowCallback | str | None = None,
) -> Run:
    """Trains in the directory `out`. The same call resumes, or does nothing if it is finished.

    After `jax.distributed.initialize`, the same call on every host trains one run over them all.

    Args:
        config: From `preset` or `load_config`. A game's name stands for its default.
        out: The run's directory, on a disk or on `gs://`.
        init: The initial model, whose architecture is used. All weights are kept if it has this
            game's actions and this head. Otherwise its output layer is reinitialized.
        label: The name of the run's arm in a report. Give the seeds of one method the same label.
        optimizer: An optax optimizer, or a function from the learning rate to one. Like the next
            two and `callback`, it may be given as `module:name`.
        loss_fn: Maps `LossInputs` to the loss of each sample.
        torso: A custom Flax module, in place of the preset's layers before the head.
        progress: Show progress on standard error.
        callback: Called with each row of metrics, on the first host.

    Returns:
        The finished run.
    """
    configure_process()
    check_platform()
    config = as_config(config).replace(map_keywords(optimizer=optimizer, loss_fn=loss_fn))
    on_row = resolve_callback(callback)
    with open_display(progress and distributed.is_first_host()) as display:
        with distributed.synchronize_hosts():
            trainer = build_trainer(config, out, init, torso, label)
            if not trainer.is_finished:
                count_runs_in_memory(trainer.compiled, trainer.initial_model)

        def report_rows(_: Trainer, rows: list[Row]) -> None:
            display.update(config.game, trainer.config.steps, rows)
            if on_row:
                on_row(dict(rows[-1]))

        train_runs([trainer], report_rows)
    return trainer.run


def init_model(config: str | Config, *, torso: Torso | str | None = None) -> Model:
    """Returns the randomly initialized model with which `train` would start.

    Args:
        config: Gives the game, the network and the seed. A game's name stands for its default.
        torso: A custom Flax module, in place of the preset's layers before the head.
    """
    config = pin_config(as_config(config).replace(map_keywords(torso=torso)))
    return initialize_randomly(config, get_torso(config.torso)).model


def build_trainer(
    config: Config,
    out: files.PathLike,
    init: Source | None = None,
    torso: Torso | str | None = None,
    label: str | None = None,
) -> Trainer:
    """Validates a run and returns its trainer, without writing anything."""
    check_platform()
    if label is not None and not label.strip():
        raise InputError(f"label={label!r} must not be empty.")
    config = pin_config(with_torso(config, torso, [init]))
    torso = get_torso(config.torso)
    if isinstance(init, Run):
        init = init.path
    run = Run(files.as_path(out))
    files.check_output_directory(run.path, STATUS, "run")
    if run.has_config:
        stored_config = read_requested_config(run)
        config, notices = merge_stored_config(config, stored_config, bool(run.status.init))
        check_same_code(run.path, stored_config, config, has_graft=init is not None)
        for notice in notices:
            _logger.warning(notice)
    if init is None:
        config, model, _ = initialize_randomly(config, torso)
        origin = RunOrigin()
    elif _has_stored_copy(run, init):
        config, model, origin = _resume_from_stored_copy(config, run, init, torso)
    else:
        source = load_model(init, torso)
        check_torso_is_used(config, [source])
        config, model, init_hash = initialize_from_model(config, source, run.has_config)
        origin = RunOrigin(init=init_hash, source_name=source.name, source_hash=source.hash)
        if label is None and not run.has_config and _has_custom_weights(source):
            label = f"init from {source.name}"  # Each seed may have weights of its own.
    origin = origin.model_copy(update={"label": label})
    trainer = Trainer(config, Run(run.path, model.torso), model, origin)
    check_user_code(trainer.compiled, model)
    for notice in describe_unused_settings(config):
        _logger.warning(notice)
    return trainer


def describe_plan(trainer: Trainer) -> dict[str, Any]:
    """Returns the resolved config of a run, and its estimated memory and disk space."""
    config = trainer.config
    return {
        "game": config.game,
        "preset": config.preset,
        "steps": config.steps,
        "resumed_from": trainer.checkpoints.get_latest_steps(),
        **estimate_resources(trainer.compiled, trainer.initial_model)._asdict(),
        "config": config.to_dict(),
    }


def _has_custom_weights(model: Model) -> bool:
    card = model.card
    return card.edited or not (card.is_trained or card.is_new_graft)


def _has_stored_copy(run: Run, init: Model | files.PathLike) -> bool:
    """Returns whether the run has a copy of the path `init`, whose file may have changed."""
    if isinstance(init, Model) or not (run.path / INITIAL_MODEL).exists():
        return False
    return run.status.source_name == get_source_name(init)


def _resume_from_stored_copy(
    config: Config, run: Run, init: Source, torso: Torso | None
) -> tuple[Config, Model, RunOrigin]:
    status = run.status
    stored = read_model(run.path / INITIAL_MODEL, str(status.source_name), torso)
    current_hash = None
    with contextlib.suppress(InputError):
        current_hash = load_model(init, torso).hash
    if current_hash != status.source_hash:
        change = "has changed" if current_hash else "cannot be read"
        _logger.warning("init=%s %s. Continuing with the stored copy.", stored.name, change)
    config, model, init_hash = initialize_from_model(config, stored, is_resume=True)
    if model.hash != stored.hash:  # The config requests another graft. The trainer rejects it.
        return config, model, RunOrigin(init=init_hash)
    return config, stored, RunOrigin(init=status.init)
