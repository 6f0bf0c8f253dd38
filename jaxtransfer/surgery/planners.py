"""Planners, which build a plan from the wirings of a target and its sources, and unit scores.

Every strategy applies one of two planners to a target of a suitable shape. Fine-tuning, selection
and mixing use `fill`; towers and progressive columns use `side_by_side`.
"""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from jaxtransfer.errors import InputError
from jaxtransfer.surgery.layer_matching import LayerMatch, match_layers
from jaxtransfer.surgery.plan import Origin, Plan
from jaxtransfer.wiring import Wiring

type GroupImportanceFn = Callable[[int, str], np.ndarray]
"""Maps a source's index and one of its groups to the importance of each unit. The most important
units are kept. It is called only for groups of which some, but not all, units are kept."""


def count_kept_units(unit_count: int, fraction: float) -> int:
    """Returns `fraction * unit_count`, rounded half up, and at least 1."""
    return max(math.floor(unit_count * fraction + 0.5), 1)


def apportion_units(total: int, weights: Sequence[float], limits: Sequence[int]) -> list[int]:
    """Divides `total` units among sources by Webster's method.

    >>> apportion_units(32, [1, 1, 1], [32, 32, 32]), apportion_units(32, [3, 1], [16, 32])
    ([11, 11, 10], [16, 16])

    Args:
        total: The number of units to divide.
        weights: The relative weight of each source.
        limits: The maximum count of each source.

    Returns:
        Counts roughly proportional to `weights`, which sum to `total` if `limits` allow it.
    """
    counts = [0] * len(weights)
    for _ in range(total):
        eligible = [i for i, weight in enumerate(weights) if weight and counts[i] < limits[i]]
        if not eligible:
            break
        counts[max(eligible, key=lambda i: weights[i] / (counts[i] + 0.5))] += 1
    return counts


def fill(
    target: Wiring,
    sources: Sequence[Wiring],
    scores: GroupImportanceFn,
    *,
    shares: Sequence[float] | None = None,
    keep: float = 1.0,
    transferable_layers: Collection[str] | None = None,
) -> Plan:
    """Plans to fill each hidden layer of the target with the sources' most important units.

    Where a source has no corresponding layer, its units are marked for distillation.

    Args:
        target: The target's wiring.
        sources: The sources' wirings.
        scores: Gives the importance of each unit, from a source's index and a group.
        shares: The mixing weight of each source, in every layer. Equal by default.
        keep: The fraction of each layer to fill. The other units stay randomly initialized.
        transferable_layers: The paths of the target's layers to fill. All by default.

    Returns:
        The plan, for `graft`.
    """
    transferable = target.layers if transferable_layers is None else transferable_layers
    mixing_weights = shares or [1] * len(sources)
    matches = [match_layers(target, source, transferable) for source in sources]
    units = {}
    for group in target.list_hidden_groups(transferable):
        width = target.groups[group]
        source_widths = _get_source_widths(sources, matches, group)
        limits = [width if source_width is None else source_width for source_width in source_widths]
        counts = apportion_units(count_kept_units(width, keep), mixing_weights, limits)
        units[group] = _select_units(sources, matches, scores, group, counts, width)
    distilled = {}
    for path, layer in target.layers.items():
        if path not in transferable or not layer.inputs or layer.is_output:
            continue
        origins = units.get(layer.outputs[0].group, ())
        source_indices = sorted({origin.source for origin in origins if origin})
        teachers = tuple(index for index in source_indices if path not in matches[index].layers)
        if teachers:
            distilled[path] = teachers
    return Plan(units, _collect_source_layers(target, matches), distilled)


def side_by_side(
    target: Wiring,
    sources: Sequence[Wiring],
    scores: GroupImportanceFn,
    *,
    keep: float = 1.0,
    transferable_layers: Sequence[Collection[str]] | None = None,
) -> Plan:
    """Plans to concatenate the sources' most important units in each hidden layer of the target.

    Args:
        target: The target's wiring. Its remaining units stay randomly initialized.
        sources: The sources' wirings.
        scores: Gives the importance of each unit, from a source's index and a group.
        keep: The fraction of each source's units to transfer.
        transferable_layers: For each source, the paths of the target's layers that it may fill.
            All by default.

    Returns:
        The plan, for `graft`.
    """
    transferable = transferable_layers or [target.layers] * len(sources)
    matches = [
        match_layers(target, source, paths)
        for source, paths in zip(sources, transferable, strict=True)
    ]
    units = {}
    for group in target.list_hidden_groups(target.layers):
        width = target.groups[group]
        kept_counts = [
            count_kept_units(source_width, keep) if source_width else 0
            for source_width in _get_source_widths(sources, matches, group)
        ]
        counts = apportion_units(width, weights=kept_counts, limits=kept_counts)
        units[group] = _select_units(sources, matches, scores, group, counts, width)
    return Plan(units, _collect_source_layers(target, matches))


def add_output_units(plan: Plan, target: Wiring, source: Wiring) -> Plan:
    """Extends a plan to the output units whose labels, such as action names, both networks have.

    Args:
        plan: A plan for the hidden layers.
        target: The target's wiring.
        source: The wiring of the plan's first source.

    Returns:
        The extended plan.

    Raises:
        InputError: If the output layers differ in `form`.
    """
    units = dict(plan.units)
    layers = dict(plan.layers)
    for path in target.labels.keys() & source.labels.keys():
        target_form = target.layers[path].form
        source_form = source.layers[path].form
        if target_form != source_form:
            raise InputError(
                f"graft.outputs=true requires equal output layers, but the source has a "
                f"{source_form} and the target a {target_form}. Unset graft.outputs."
            )
        source_labels = source.labels[path]
        units[path] = tuple(
            Origin(0, path, source_labels.index(label)) if label in source_labels else None
            for label in target.labels[path]
        )
        layers[path] = {0: path}
    return Plan(units, layers, plan.distilled)


def _get_source_widths(
    sources: Sequence[Wiring], matches: list[LayerMatch], group: str
) -> list[int | None]:
    """Returns the width of each source's counterpart of `group`, or None if it has none."""
    return [
        source.groups[match.groups[group]] if group in match.groups else None
        for source, match in zip(sources, matches, strict=True)
    ]


def _select_units(
    sources: Sequence[Wiring],
    matches: list[LayerMatch],
    scores: GroupImportanceFn,
    group: str,
    counts: list[int],
    width: int,
) -> tuple[Origin | None, ...]:
    """Returns each source's top `counts` units in index order, padded with None to `width`."""
    origins: list[Origin | None] = []
    for source_index, count in enumerate(counts):
        source_group = matches[source_index].groups.get(group)
        selected = list(range(count))
        if source_group and 0 < count < sources[source_index].groups[source_group]:
            order = np.argsort(-scores(source_index, source_group), kind="stable")
            selected = sorted(order[:count].tolist())
        origins += [Origin(source_index, source_group, unit) for unit in selected]
    origins += [None] * (width - len(origins))
    return tuple(origins)


def _collect_source_layers(target: Wiring, matches: list[LayerMatch]) -> dict[str, dict[int, str]]:
    """Returns `Plan.layers` for `matches`."""
    layers: dict[str, dict[int, str]] = {}
    for path in target.layers:
        for source_index, match in enumerate(matches):
            if path in match.layers:
                layers.setdefault(path, {})[source_index] = match.layers[path]
    return layers
