"""Expands a study's file to the configs of its variants. It opens no source, and needs no JAX."""

import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxtransfer.config import Config, games, presets, tables
from jaxtransfer.config.run import TRANSFER_SECTIONS
from jaxtransfer.config.study import StudyConfig
from jaxtransfer.config.transfer import AUTO
from jaxtransfer.errors import InputError
from jaxtransfer.experiments.request import ExperimentRequest, get_relative_name
from jaxtransfer.initialization.strategies import check_strategy_name
from jaxtransfer.selection.alpha import MAX_ALPHAS, Alpha, parse_alphas
from jaxtransfer.storage import files
from jaxtransfer.storage.specs import SCRATCH, ExperimentSpec, Layout, Variant
from jaxtransfer.training.configuration import preset

MAX_RUNS = 100_000


def read_study(
    study: files.PathLike | Mapping[str, Any], changes: Mapping[str, Any] | None = None
) -> ExperimentRequest:
    """Reads a study's file, or takes its table. Relative paths start at the file's directory."""
    if isinstance(study, Mapping):
        parsed = StudyConfig.from_dict(study, changes)
        base_directory = Path.cwd()
    else:
        path = files.as_path(study)
        parsed = StudyConfig.from_dict(tables.read_toml(path), changes)
        base_directory = path.parent.resolve()
    strategies = [name for name in parsed.strategies if name != SCRATCH]
    for name in strategies:
        check_strategy_name(name)
    axes = (parsed.targets, parsed.seeds, [SCRATCH, *strategies], *parsed.grid.values())
    check_run_count(math.prod(map(len, axes)))
    locations = (resolve_source_path(source, base_directory) for source in parsed.sources)
    sources = {get_relative_name(location, base_directory): location for location in locations}
    spec = ExperimentSpec(
        variants=_expand_variants(parsed, base_directory),
        seeds=parsed.seeds,
        sources=tuple(sources),
        trained_sources=_expand_trained_sources(parsed),
        same_game=parsed.same_game,
        alphas=_expand_alphas(parsed),
        every_source=parsed.every_source,
        # `auto` comes last, so that it can share the runs of any other strategy.
        strategies=tuple(sorted(strategies, key=lambda name: name == AUTO)),
    )
    return ExperimentRequest(spec, Layout.STUDY, sources, base_directory)


def check_run_count(run_count: int) -> None:
    if run_count > MAX_RUNS:
        raise InputError(f"The study has over {MAX_RUNS:,} runs. Split it, or shrink its grid.")


def check_portable(spec: ExperimentSpec) -> None:
    """Raises an `InputError` if a new process could not make one of the spec's environments."""
    configs = (*spec.trained_sources, *(variant.config for variant in spec.variants))
    for game in {config.game for config in configs}:
        if not game.startswith(games.GYMNASIUM_PREFIX):
            continue
        import gymnasium

        entry = gymnasium.registry.get(game.removeprefix(games.GYMNASIUM_PREFIX))
        if entry and not str(entry.entry_point).startswith("gymnasium."):
            raise InputError(
                f"A worker process cannot know {game}, which is registered only in this one. "
                'Use executor="in-process".'
            )


def is_global_source(source: str) -> bool:
    """Returns whether every machine finds `source` under the same name."""
    return bool(re.match(r"zoo(:|$)|(gs|hf)://", source))


def resolve_source_path(source: str, base_directory: Path) -> str:
    return source if is_global_source(source) else str(base_directory / files.as_path(source))


def _expand_alphas(study: StudyConfig) -> tuple[Alpha, ...]:
    alphas: dict[Alpha, None] = {}
    for given in study.alphas:
        alphas |= dict.fromkeys(parse_alphas(given))
        if len(alphas) > MAX_ALPHAS + 2:
            raise InputError(f"The study has more than {MAX_ALPHAS:,} alphas.")
    return tuple(alphas)


def _expand_variants(study: StudyConfig, base_directory: Path) -> tuple[Variant, ...]:
    points = [
        dict(zip(study.grid, values, strict=True))
        for values in itertools.product(*study.grid.values())
    ]
    variants = []
    for game, point in itertools.product(study.targets, points):
        config = _build_point_config(game, study.settings, point)
        if config.probe.target:
            target = resolve_source_path(config.probe.target, base_directory)
            config = config.replace({"probe.target": target})
        # Numbers are taken as validated, so that 1e6 is a count.
        values = tables.flatten_table(config.to_dict()) if point else {}
        numbers = {key: values[key] for key in point if isinstance(values.get(key), int | float)}
        variants.append(Variant(config=config, grid=point | numbers))
    if "steps" not in study.grid and len({variant.config.steps for variant in variants}) > 1:
        raise InputError("The study's presets or targets come with unequal budgets. Set `steps`.")
    return tuple(variants)


def _expand_trained_sources(study: StudyConfig) -> tuple[Config, ...]:
    trained = study.train_sources
    if trained is None:
        return ()
    shared = {
        key: value for key, value in study.settings.items() if not key.startswith(TRANSFER_SECTIONS)
    }
    settings = shared | trained.settings | {"steps": trained.steps}
    try:
        return tuple(_build_config(game, settings) for game in trained.games)
    except InputError as error:
        raise InputError(f"With train_sources: {error}") from None


def _build_point_config(game: str, fixed: tables.Table, point: tables.Table) -> Config:
    """An error names the point of the grid, unless the fixed settings alone cause it too."""
    try:
        return _build_config(game, fixed | point)
    except InputError as error:
        try:
            _build_config(game, fixed)
        except InputError as fixed_error:
            if fixed_error.args == error.args:
                raise fixed_error from None
        values = ", ".join(f"{key}={value!r}" for key, value in point.items())
        raise InputError(f"With {values}: {error}") from None


def _build_config(game: str, settings: tables.Table) -> Config:
    changes = dict(settings)
    return preset(str(changes.pop("preset", presets.DEFAULT_PRESET)), changes, game=game)
