"""Converts a launch's job into a command and input files that are valid on another machine.

The job is validated here, before anything is billed.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxtransfer.cloud import sizing
from jaxtransfer.cloud.bundle import CloudJob
from jaxtransfer.cloud.user_modules import collect_modules
from jaxtransfer.config import Config, games, presets, tables, user_code
from jaxtransfer.config.launch import LaunchConfig
from jaxtransfer.errors import InputError
from jaxtransfer.experiments.grid import is_global_source, read_study, resolve_source_path
from jaxtransfer.experiments.request import ExperimentRequest
from jaxtransfer.storage import files, hub
from jaxtransfer.training import configuration

if TYPE_CHECKING:
    from jaxtransfer.networks import Torso

_CONFIG_FILE = "settings.toml"
_INIT_FILE = "init.safetensors"
_STUDY_FILE = "study.toml"
_KEYS_WITH_PATHS = ("probe.target", "graft.shares", "graft.units")


class _BundledFile(NamedTuple):
    """A local file that a study reads."""

    local_path: str
    bundle_path: str
    content: bytes


class PackagedJob(NamedTuple):
    job: CloudJob
    workload: sizing.Workload


def package_job(config: LaunchConfig, base_directory: Path) -> PackagedJob:
    """Returns the job of `config`, whose relative paths are resolved against `base_directory`."""
    if config.study is not None:
        return _package_study(base_directory / files.as_path(config.study))
    return _package_run(tables.flatten_table(config.train or {}), base_directory)


def _package_run(train_table: tables.Table, base_directory: Path) -> PackagedJob:
    overrides = dict(train_table)
    init = _pop_string(overrides, "init")
    config = _read_run_config(overrides, base_directory)
    _check_trackers([config])

    from jaxtransfer.initialization.architecture import with_network
    from jaxtransfer.models.loading import load_model
    from jaxtransfer.models.torsos import get_torso

    references = user_code.get_references(config).items()
    pinned_config = config.derive(
        {key: user_code.pin_reference(key, name, base_directory) for key, name in references}
    )
    arguments = ["train", config.game, f"--config={_CONFIG_FILE}"]
    inputs = {}
    if init is not None:
        torso = get_torso(pinned_config.torso)
        model = load_model(resolve_source_path(init, base_directory), torso)
        inputs[_INIT_FILE] = model.to_bytes()
        arguments.append(f"--init={_INIT_FILE}")
        pinned_config = with_network(pinned_config, model.card.network)
        config = config.derive(
            _rewrite_paths(
                tables.flatten_table(config.to_dict()),
                lambda name: _INIT_FILE if name in (init, model.name) else name,
            )
        )
    inputs[_CONFIG_FILE] = tables.dump_toml(config.to_dict()).encode()
    run_plan = sizing.plan_run(pinned_config)
    return PackagedJob(_make_job(arguments, inputs, [config], base_directory), run_plan)


def _read_run_config(overrides: tables.Table, base_directory: Path) -> Config:
    game = _pop_string(overrides, "game")
    preset_name = _pop_string(overrides, "preset")
    config_file = _pop_string(overrides, "config")
    if preset_name is not None and config_file is not None:
        raise InputError(
            f"Give train.preset={preset_name!r} or train.config={config_file!r}, not both."
        )
    if config_file is not None:
        config_path = base_directory / files.as_path(config_file)
        return configuration.load_config(config_path, overrides, game=game)
    if game is None:
        raise InputError("train.game is required.")
    return configuration.preset(preset_name or presets.DEFAULT_PRESET, overrides, game=game)


def _package_study(study_path: Path) -> PackagedJob:
    """Returns the study with its local files bundled, and their paths rewritten to match."""
    request = read_study(study_path)
    _check_trackers(request.spec.configs)

    from jaxtransfer.experiments.planner import plan_dry_run
    from jaxtransfer.models.torsos import get_torso

    plan = plan_dry_run(request)
    torso = get_torso(plan.target_runs[0].config.torso)
    base_directory = study_path.parent.resolve()
    source_files = list(_bundle_sources(request, base_directory, torso))
    bundled_files = [*source_files, *_bundle_probe_targets(request, torso)]
    bundle_paths = {file.local_path: file.bundle_path for file in bundled_files}
    table = tables.flatten_table(tables.read_toml(study_path))
    table["sources"] = [
        *filter(_is_readable_by_workers, request.sources),
        *(file.bundle_path for file in source_files),
    ]
    table |= _rewrite_paths(
        table, lambda name: bundle_paths.get(resolve_source_path(name, base_directory), name)
    )
    inputs = {file.bundle_path: file.content for file in bundled_files}
    inputs[_STUDY_FILE] = tables.dump_toml(table).encode()
    job = _make_job(["sweep", _STUDY_FILE], inputs, request.spec.configs, base_directory)
    return PackagedJob(job, plan)


def _make_job(
    arguments: Sequence[str], inputs: dict[str, bytes], configs: Sequence[Config], directory: Path
) -> CloudJob:
    """Adds the extras and the modules that `configs` need. `directory` is searched for modules."""
    module_names = {
        user_code.get_module_name(reference)
        for config in configs
        for reference in user_code.get_references(config).values()
    }
    for game in {config.game for config in configs}:
        if game.startswith(games.GYMNASIUM_PREFIX):
            module_names.add(_get_environment_module(game))
    modules = collect_modules(module_names, directory)
    extras = ["tpu", "tensorboard"] if any(item.log.tensorboard for item in configs) else ["tpu"]
    return CloudJob(arguments, inputs | modules.inputs, extras, modules.requirements)


def _check_trackers(configs: Sequence[Config]) -> None:
    if any(config.log.wandb for config in configs):
        raise InputError(
            "log.wandb=true needs an API key on the workers, and a launch copies no credentials. "
            "Remove it, or use log.tensorboard."
        )


def _get_environment_module(game: str) -> str:
    """Returns the module of one of Gymnasium's own environments, and rejects any other."""
    import gymnasium

    entry = gymnasium.registry.get(game.removeprefix(games.GYMNASIUM_PREFIX))
    entry_point = str(entry and entry.entry_point)
    if not entry_point.startswith("gymnasium."):
        raise InputError(
            f"A worker cannot create game={game}, which only this process has registered. "
            "Use a built-in game, or the full id of one of Gymnasium's own environments."
        )
    return user_code.get_module_name(entry_point)


def _rewrite_paths(table: tables.Table, rewrite_path: Callable[[str], str]) -> tables.Table:
    """Returns the entries of the flat `table` that name files, with `rewrite_path` applied."""

    def rewrite_value(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(rewrite_value, value))
        if isinstance(value, dict):
            return {rewrite_path(name): rewrite_value(item) for name, item in value.items()}
        return rewrite_path(value) if isinstance(value, str) else value

    return {key: rewrite_value(table[key]) for key in table if key.endswith(_KEYS_WITH_PATHS)}


def _is_readable_by_workers(source: str) -> bool:
    """A model on the Hub is bundled, since downloading it may need the user's token."""
    return is_global_source(source) and not hub.is_hub_url(source)


def _bundle_sources(
    request: ExperimentRequest, base_directory: Path, torso: "Torso | None"
) -> Iterator[_BundledFile]:
    from jaxtransfer.models.loading import load_sources

    names = itertools.filterfalse(_is_readable_by_workers, request.sources)
    sources = [request.sources[name] for name in names]
    if not sources:
        return
    for model in load_sources(sources, target="", torso=torso):
        local_path = resolve_source_path(model.name, base_directory)
        bundle_path = f"sources/{Path(model.name).stem}-{model.hash[:6]}.safetensors"
        yield _BundledFile(local_path, bundle_path, model.to_bytes())


def _bundle_probe_targets(
    request: ExperimentRequest, torso: "Torso | None"
) -> Iterator[_BundledFile]:
    """Yields the local recordings and policies that `probe.target` names."""
    from jaxtransfer.models.loading import load_model

    targets = sorted({variant.config.probe.target or "zoo" for variant in request.spec.variants})
    for index, target in enumerate(itertools.filterfalse(_is_readable_by_workers, targets)):
        if files.is_recording(target):
            yield _BundledFile(target, f"probes/{index}.npy", Path(target).read_bytes())
        else:
            content = load_model(target, torso).to_bytes()
            yield _BundledFile(target, f"probes/{index}.safetensors", content)


def _pop_string(train_table: tables.Table, key: str) -> str | None:
    value = train_table.pop(key, None)
    if not isinstance(value, str | None):
        raise InputError(f"train.{key}={value!r} must be a quoted string.")
    return value
