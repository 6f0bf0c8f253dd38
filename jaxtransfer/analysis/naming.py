"""Groups runs into arms that differ only in seed, and names each arm by its distinct settings."""

import collections
import json
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxtransfer.analysis.discovery import RunEntry
from jaxtransfer.config import ProtocolConfig, tables, user_code
from jaxtransfer.config.run import DURATIONS
from jaxtransfer.storage.specs import SCRATCH

_PROTOCOL_DEFAULTS = {f"env.{key}": value for key, value in ProtocolConfig().to_dict().items()}
_IGNORED_PREFIXES = ("game", "seed", "init_stream", "log.", "eval.", *_PROTOCOL_DEFAULTS)
_TRANSFER_PREFIXES = ("tuning.", "graft.")
_SCHEDULE_KEYS = (*DURATIONS, "rescheduled_at")
_MAX_KEYS_IN_NAME = 3
_MAX_VALUE_LENGTH = 30


def group_items[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Returns the groups of `items` with an equal `key`, in order of first occurrence."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def format_alpha(alpha: float | str) -> str:
    return alpha if isinstance(alpha, str) else f"{alpha:g}"


def format_arm_name(strategy: str, sources: Sequence[str]) -> str:
    """Returns the description of a run's initialization.

    >>> format_arm_name("mix", ["zoo:Pong", "zoo:Gopher"]), format_arm_name("scratch", [])
    ('mix from zoo:Pong + zoo:Gopher', 'scratch')
    """
    return f"{strategy} from {' + '.join(sources)}" if sources else strategy


def append_settings(name: str, settings: str) -> str:
    return f"{name} ({settings})" if settings else name


def format_alpha_suffix(alphas: str) -> str:
    """Returns the end of an arm's name that distinguishes it by its `alphas` cell."""
    return f", alpha {alphas or 'none'}"


def format_settings(values: Mapping[str, str]) -> str:
    """Returns a cell of the curve table's `settings` column. A preset appears without its key."""
    return ", ".join(text if key == "preset" else f"{key}={text}" for key, text in values.items())


def parse_settings(settings: str, preset: str) -> dict[str, str]:
    """Inverts `format_settings`, for a run with this `preset`.

    >>> parse_settings("dqn, graft.layers=a, b, steps=10", "dqn")
    {'preset': 'dqn', 'graft.layers': 'a, b', 'steps': '10'}
    """
    values: dict[str, str] = {}
    key = ""
    for part in filter(None, settings.split(", ")):
        if "=" in part:
            key, _, text = part.partition("=")
            values[key] = text
        elif part == preset or not key:
            values["preset"] = part
        else:
            values[key] += f", {part}"
    return values


def parse_number(text: str) -> float | None:
    """Returns the finite number in `text`, or None if it is other text."""
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _compute_short_digest(value: Any) -> str:
    return tables.compute_digest(value)[:6]


def _format_value(value: Any) -> str:
    if user_code.is_reference(value) and "@" in value:  # A source such as zoo:Pong has no digest.
        return user_code.format_reference(value)
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return _compute_short_digest(value) if len(text) > _MAX_VALUE_LENGTH else text


class _RunDescription:
    """A run while its arm and its baseline are being assigned.

    Attributes:
        entry: The run's location and its description in a manifest.
        metadata: Its values of `curve_table.METADATA_COLUMNS`.
        settings: The settings that affect its learning, by dotted key. Empty until it has started.
        init: The identifier of its initial model, if it has one.
    """

    def __init__(self, entry: RunEntry) -> None:
        self.entry = entry
        self.metadata: dict[str, Any] = {
            "run": entry.name,
            "game": entry.game,
            "strategy": entry.strategy,
            "sources": " + ".join(entry.sources),
            "mixing_weights": " ".join(f"{weight:g}" for weight in entry.mixing_weights),
            "alphas": " ".join(map(format_alpha, entry.alphas)),
            "seed": entry.seed,
            "selection_steps": entry.selection_steps,
            "baseline": "",
            "preset": "",
            "protocol": "",
            "state": "pending",
            "budget_steps": 0,
            "warmup_steps": 0,
            "eval_score": np.nan,
        }
        self.settings: dict[str, Any] = {}
        self.init = None
        if not entry.stored_run:
            return
        config, record = entry.stored_run
        graft_options = entry.graft_options
        if graft_options is None:
            graft_options = tables.flatten_table(config.graft.to_dict(), "graft.")
        identity = {
            **config.get_identity(),
            **graft_options,
            "rescheduled_at": list(record.rescheduled_at),
        }
        ignored_prefixes: tuple[str, ...] = _IGNORED_PREFIXES
        if self.is_scratch:
            ignored_prefixes += _TRANSFER_PREFIXES
        self.settings = {
            key: value
            for key, value in identity.items()
            if key == "eval.epsilon" or not key.startswith(ignored_prefixes)
        }
        self.init = record.init
        # A study that sweeps a protocol key has separate scratch runs for each value.
        protocol_overrides = [
            f"{key}={_format_value(identity[key])}"
            for key, default in _PROTOCOL_DEFAULTS.items()
            if identity[key] != default and key not in entry.grid
        ]
        self.metadata |= {
            "preset": config.preset,
            "protocol": " ".join(protocol_overrides),
            "state": record.state,
            "budget_steps": config.steps,
            "warmup_steps": config.replay.warmup_steps if config.replay else 0,
            "eval_score": np.mean(record.eval_scores) if record.eval_scores else np.nan,
        }

    @property
    def is_scratch(self) -> bool:
        return self.entry.strategy == SCRATCH

    @property
    def method(self) -> tuple[str, str]:
        """The label or strategy, and the preset. The names of one method show the same keys."""
        return self.entry.label or self.entry.strategy, self.metadata["preset"]

    def get_setting_id(self, key: str) -> tuple[str, str, str]:
        """Returns a hashable form of the setting `key` on this run's game."""
        return self.entry.game, key, repr(self.settings.get(key))


def _find_varying_keys(runs: Sequence[_RunDescription]) -> set[str]:
    """Returns the keys of the settings in which `runs` differ."""
    keys = set().union(*(run.settings for run in runs))
    first = runs[0].settings
    return {key for key in keys if any(run.settings.get(key) != first.get(key) for run in runs)}


def _find_majority_schedules(runs: Sequence[_RunDescription]) -> set[tuple[str, str, str]]:
    """Returns the game, key and value of each schedule that most runs of that game have."""
    counts = collections.Counter(run.get_setting_id(key) for run in runs for key in _SCHEDULE_KEYS)
    run_counts = collections.Counter(run.entry.game for run in runs)
    return {
        (game, key, value)
        for (game, key, value), count in counts.items()
        if 2 * count > run_counts[game]
    }


def _assign_settings(runs: Sequence[_RunDescription]) -> None:
    """Sets `settings` to the swept keys, and any others that would otherwise vary within an arm."""
    started_runs = [run for run in runs if run.settings]
    varying_keys: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    groups = group_items(
        started_runs,
        lambda run: (run.entry.game, run.entry.sources, repr(run.entry.grid), run.method),
    )
    for group in groups:
        varying_keys[group[0].method].update(_find_varying_keys(group))
    has_several_presets = len({run.metadata["preset"] for run in started_runs}) > 1
    # A minority of runs with another budget, and thus other schedules, must not rename the rest.
    majority_schedules = _find_majority_schedules(started_runs)
    for run in runs:
        items = [
            (key, run.settings.get(key))
            for key in sorted(varying_keys[run.method] - run.entry.grid.keys())
            if run.get_setting_id(key) not in majority_schedules
        ]
        if len(items) > _MAX_KEYS_IN_NAME:
            last_index = _MAX_KEYS_IN_NAME - 1
            items[last_index:] = [("others", _compute_short_digest(items[last_index:]))]
        settings = {**run.entry.grid, **dict(items)}
        if has_several_presets and run.settings:
            settings = {"preset": run.metadata["preset"], **settings}
        texts = {key: _format_value(value) for key, value in settings.items()}
        run.metadata["settings"] = format_settings(texts)


def _group_by_arm(runs: Iterable[_RunDescription]) -> list[list[_RunDescription]]:
    return group_items(runs, lambda run: (run.entry.game, run.metadata["arm"]))


def _assign_arm_names(runs: Sequence[_RunDescription]) -> None:
    is_all_scratch = all(run.is_scratch for run in runs)
    for run in runs:
        settings = run.metadata["settings"]
        if is_all_scratch and settings and not run.entry.label:
            run.metadata["arm"] = settings
        else:
            name = run.entry.label or format_arm_name(run.entry.strategy, run.entry.sources)
            run.metadata["arm"] = append_settings(name, settings)
    # Two alphas can give the same sources different mixing weights.
    for arm in _group_by_arm(runs):
        if len({run.entry.alphas for run in arm}) > 1:
            for run in arm:
                run.metadata["arm"] += format_alpha_suffix(run.metadata["alphas"])
    # Two transfers with equal settings can start one seed from different models.
    for arm in _group_by_arm(runs):
        seed_groups = group_items((run for run in arm if run.init), lambda run: run.entry.seed)
        if any(len({run.init for run in group}) > 1 for group in seed_groups):
            for run in arm:
                run.metadata["arm"] += f" in {run.entry.origin}"


def _is_matching_baseline(scratch_run: _RunDescription, run: _RunDescription) -> bool:
    """Returns whether both runs have the same game, and differ only in transfer settings."""
    if scratch_run.entry.game != run.entry.game:
        return False
    return all(key.startswith(_TRANSFER_PREFIXES) for key in _find_varying_keys([scratch_run, run]))


def _assign_baselines(runs: Sequence[_RunDescription]) -> None:
    """Sets `baseline` to the scratch arm in the manifest, or else to one with equal settings."""
    scratch_runs = [run for run in runs if run.is_scratch]
    scratch_by_path = {run.entry.path: run for run in scratch_runs}
    scratch_arms = _group_by_arm(scratch_runs)
    for arm in _group_by_arm(run for run in runs if not run.is_scratch):
        candidates = [
            scratch_by_path[run.entry.baseline_path]
            for run in arm
            if run.entry.baseline_path in scratch_by_path
        ]
        if not candidates:
            candidates = [run for run, *_ in scratch_arms if _is_matching_baseline(run, arm[0])]
        if not candidates:
            continue
        # Only a run that has started has its settings in its arm's name.
        baseline = max(candidates, key=lambda run: bool(run.settings))
        for run in arm:
            run.metadata["baseline"] = baseline.metadata["arm"]


def describe_runs(entries: Iterable[RunEntry]) -> pd.DataFrame:
    """Returns one row of `curve_table.METADATA_COLUMNS` for each of `entries`."""
    runs = [_RunDescription(entry) for entry in entries]
    _assign_settings(runs)
    _assign_arm_names(runs)
    _assign_baselines(runs)
    return pd.DataFrame([run.metadata for run in runs])
