"""A graft's plan: the origin of each unit of the target network."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jaxtransfer.wiring import Wiring


class Origin(NamedTuple):
    """One unit of one source.

    Attributes:
        source: The index of the source.
        group: The unit's group in the source. None if the source has no corresponding unit, so
            that the target's unit is distilled from it.
        unit: The unit's index in `group`.
    """

    source: int
    group: str | None = None
    unit: int = 0


@dataclasses.dataclass(frozen=True)
class Plan:
    """The input of `graft`. Every strategy is a function that returns one.

    Attributes:
        units: For each group of the target, the origin of each unit. Units with None, and groups
            that are omitted, stay randomly initialized.
        layers: For each layer of the target, the corresponding layer of each source, by source
            index. Layers that are omitted stay randomly initialized.
        distilled: For each layer, the indices of the sources that have units in it, but no weights
            to copy. `graft` leaves those units randomly initialized, for distillation to train.
    """

    units: Mapping[str, tuple[Origin | None, ...]]
    layers: Mapping[str, Mapping[int, str]]
    distilled: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    def get_origins(self, wiring: Wiring, layer: str) -> list[Origin | None]:
        """Looks up the origin of each output of a layer.

        Args:
            wiring: The target's wiring.
            layer: The layer's path.

        Returns:
            For each output: its origin if it is copied, an origin without a group if it is
            distilled, and None if it stays randomly initialized.
        """
        copied_sources = self.layers.get(layer, {})
        distilled_sources = self.distilled.get(layer, ())

        def get_origin(group: str, unit: int) -> Origin | None:
            origin = self.units[group][unit] if group in self.units else None
            if origin is None:
                return None
            if origin.source in distilled_sources:
                return Origin(origin.source)
            return origin if origin.source in copied_sources else None

        return [get_origin(group, unit) for group, unit, _ in wiring.list_outputs(layer)]

    def get_masks(
        self, wiring: Wiring, predicate: Callable[[Origin], object] = bool
    ) -> dict[str, np.ndarray]:
        """Computes the masks of the transferred outputs.

        Args:
            wiring: The target's wiring.
            predicate: Restricts the masks to the origins for which it is true.

        Returns:
            By layer path, one boolean for each output.
        """
        masks = {}
        for path in wiring.layers:
            origins = self.get_origins(wiring, path)
            masks[path] = np.array([bool(origin and predicate(origin)) for origin in origins])
        return masks

    def drop_units(self, predicate: Callable[[Origin], bool]) -> Self:
        """Returns a plan that does not copy the units whose origins satisfy `predicate`."""

        def filter_origin(origin: Origin | None) -> Origin | None:
            return None if origin and origin.group and predicate(origin) else origin

        units = {group: tuple(map(filter_origin, origins)) for group, origins in self.units.items()}
        return dataclasses.replace(self, units=units)

    def to_json(self) -> dict[str, Any]:
        """Returns the plan as JSON values, in the format of a model's metadata."""
        return {
            "units": {
                group: [list(origin) if origin else None for origin in origins]
                for group, origins in self.units.items()
            },
            "layers": {
                path: [list(pair) for pair in source_paths.items()]
                for path, source_paths in self.layers.items()
            },
            "distilled": {path: list(sources) for path, sources in self.distilled.items()},
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Parses the result of `to_json`."""
        units = {
            group: tuple(Origin(*origin) if origin else None for origin in origins)
            for group, origins in stored["units"].items()
        }
        layers = {path: dict(pairs) for path, pairs in stored["layers"].items()}
        distilled = {path: tuple(sources) for path, sources in stored.get("distilled", {}).items()}
        return cls(units, layers, distilled)
