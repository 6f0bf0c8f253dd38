"""Applies `graft.units`: the units that the user has selected by layer, source and index."""

import collections
import dataclasses
from collections.abc import Sequence

from jaxtransfer.config.transfer import SourceIndices
from jaxtransfer.errors import InputError
from jaxtransfer.models.model import Model
from jaxtransfer.surgery import Origin, Plan
from jaxtransfer.wiring import Wiring


def count_units_by_source(units: SourceIndices) -> list[tuple[str, float]]:
    """Returns each source's name with its number of selected units, as its mixing weight."""
    counts = collections.Counter(name for _, name, indices in units for _ in indices)
    return list(counts.items())


def assign_units(
    plan: Plan, target: Wiring, sources: Sequence[Model], units: SourceIndices
) -> Plan:
    """Returns `plan`, in which each layer of `units` starts with those units and has no others.

    Args:
        plan: The strategy's plan, which the other layers keep.
        target: The target's wiring.
        sources: The sources, in the order of the plan's source indices.
        units: Triples of a layer pattern, a source's name and indices in that source's layer.

    Raises:
        InputError: If a layer, a source or an index does not exist, or a layer has too few units.
    """
    origins: dict[str, list[Origin]] = collections.defaultdict(list)
    for pattern, name, indices in units:
        paths = target.list_hidden_groups(target.match_layers([pattern], "graft.units"))
        if not paths:
            hidden_layers = ", ".join(target.list_hidden_groups(target.layers))
            raise InputError(f"graft.units: {pattern!r} must match one of {hidden_layers}.")
        for path in paths:
            origins[path] += _list_origins(plan, path, sources, name, indices)
    groups = dict(plan.units)
    for path, selected in origins.items():
        width = target.groups[path]
        [(origin, count)] = collections.Counter(selected).most_common(1)
        if count > 1:
            name = sources[origin.source].name
            raise InputError(f"graft.units selects index {origin.unit} of {name} twice in {path}.")
        if len(selected) > width:
            raise InputError(f"graft.units selects {len(selected)} units, but {path} has {width}.")
        groups[path] = (*selected, *[None] * (width - len(selected)))
    distilled = {path: indices for path, indices in plan.distilled.items() if path not in origins}
    return dataclasses.replace(plan, units=groups, distilled=distilled)


def _list_origins(
    plan: Plan, path: str, sources: Sequence[Model], name: str, indices: Sequence[int]
) -> list[Origin]:
    names = [source.name for source in sources]
    if name not in names:
        raise InputError(
            f"graft.units names the source {name!r}, but the selected ones are {', '.join(names)}."
        )
    source_index = names.index(name)
    group = plan.layers.get(path, {}).get(source_index)
    if group is None:
        raise InputError(
            f"graft.units: no layer of {name} corresponds to {path}, or graft.layers excludes it."
        )
    width = sources[source_index].wiring.groups[group]
    if max(indices) >= width:
        raise InputError(
            f"graft.units: index {max(indices)} must be from 0 to {width - 1} in {group} of {name}."
        )
    return [Origin(source_index, group, index) for index in indices]
