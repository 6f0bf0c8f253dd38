"""Completes a requested spec with the settings that its experiment was started with."""

from jaxtransfer import envs
from jaxtransfer.config import Config, tables
from jaxtransfer.storage.specs import ExperimentSpec, Variant
from jaxtransfer.training.configuration import merge_stored_config

_IMAGE_CURVE_STEPS = 1_000
_VECTOR_CURVE_STEPS = 100
_FORMAT_1_SETTINGS = {"init_stream": 0, "eval.initial": False, "eval.curve_steps": 0}


def merge_stored_spec(
    requested: ExperimentSpec, stored: ExperimentSpec | None
) -> tuple[ExperimentSpec, list[str]]:
    """Merges each config with the stored one for its game, or gives it the defaults.

    Returns:
        The spec, and a message for each stored setting that differs from the present preset.
    """
    stored_variants = stored.variants if stored else ()
    by_point = {_get_point_key(variant): variant.config for variant in stored_variants}
    # A new point of the grid gets the settings of the others, so that they can be compared.
    by_preset = {(old.config.game, old.config.preset): old.config for old in stored_variants}
    notices: list[str] = []

    def merge_config(config: Config, stored_config: Config | None) -> Config:
        if stored_config is None:
            return config
        merged, config_notices = merge_stored_config(config, stored_config)
        notices.extend(config_notices)
        return merged

    variants = []
    for variant in requested.variants:
        config = variant.config
        old = by_point.get(_get_point_key(variant)) or by_preset.get((config.game, config.preset))
        config = merge_config(config, old)
        if not (old and _inherits_experiment_settings(config, old)):
            config = with_experiment_defaults(config)
        variants.append(variant.model_copy(update={"config": config}))
    stored_sources = {config.game: config for config in (stored.trained_sources if stored else ())}
    trained_sources = tuple(
        merge_config(config, stored_sources.get(config.game))
        for config in requested.trained_sources
    )
    changes = {"variants": tuple(variants), "trained_sources": trained_sources}
    return requested.model_copy(update=changes), notices


def with_experiment_defaults(config: Config) -> Config:
    """Returns `config` with an evaluation curve, and another `init_stream` than a plain run's."""
    config = with_format_1_settings(config).with_defaults({"init_stream": 1})
    if not config.eval.episodes:
        return config
    if not 0 < config.eval.every_steps < config.steps:
        has_images = envs.get_env_spec(config.game, config.env.protocol).has_images
        curve_steps = _IMAGE_CURVE_STEPS if has_images else _VECTOR_CURVE_STEPS
        config = config.with_defaults({"eval.curve_steps": curve_steps})
    has_curve = bool(config.eval.curve_steps or config.eval.every_steps)
    return config.with_defaults({"eval.initial": has_curve})


def with_format_1_settings(config: Config) -> Config:
    """Returns `config` without what `with_experiment_defaults` adds, as format 1 trained it."""
    return config.with_defaults(_FORMAT_1_SETTINGS)


def _get_point_key(variant: Variant) -> str:
    return tables.compute_digest([variant.config.game, variant.grid])


def _inherits_experiment_settings(config: Config, stored: Config) -> bool:
    """Returns whether the merge gave `config` the stream and the evaluation curve of `stored`."""
    return (
        config.preset == stored.preset
        and config.eval.every_steps == stored.eval.every_steps
        and not any(map(stored.is_explicit, _FORMAT_1_SETTINGS))
    )
