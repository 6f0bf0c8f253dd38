"""The summary of a graft, layer by layer. A model's metadata stores it under these field names."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import pydantic

from jaxtransfer import formatting
from jaxtransfer.config.transfer import GraftConfig, ProbeConfig

if TYPE_CHECKING:
    import pandas as pd


class LayerSummary(pydantic.BaseModel, frozen=True):
    """The result of a graft for one layer.

    Attributes:
        layer: The layer's path.
        units: The number of outputs.
        kernels: By source index, the source's indices of the copied outputs.
        distilled: The number of distilled outputs.
        refitted: Whether the copied units were refitted by least squares.
        frozen: The number of outputs that are frozen when training starts.
        dormant: The number of units that are dormant on the target's states. None if the layer
            produces no hidden units.
        exact: Whether each copied unit computes the same function of its inputs as in its source.
    """

    layer: str
    units: int
    kernels: dict[int, tuple[int, ...]]
    distilled: int
    refitted: bool
    frozen: int
    dormant: int | None
    exact: bool

    @property
    def copied(self) -> dict[int, int]:
        """The number of copied outputs, by source index."""
        return {source: len(units) for source, units in self.kernels.items()}

    @property
    def random_count(self) -> int:
        """The number of randomly initialized outputs."""
        return self.units - self.distilled - sum(self.copied.values())

    @property
    def how(self) -> str:
        """The initialization methods of the outputs, such as "copied + fresh"."""
        methods = {
            "copied": self.kernels and not self.refitted,
            "refitted": self.refitted,
            "distilled": self.distilled,
            "fresh": self.random_count,
        }
        return " + ".join(method for method, is_used in methods.items() if is_used)


class GraftSummary(pydantic.BaseModel, frozen=True):
    """The inputs and the result of a graft.

    Attributes:
        sources: The sources' names, nearest first.
        shares: The mixing weight of each source.
        options: The resolved `graft` section of the config.
        probe: The `probe` section of the config.
        layers: The result for each layer.
        exact: Whether every transferred unit has the same output as in its source, on any state.
        parameters: The number of parameters of the new network.
        distil_loss: The mean loss over the last tenth of the distillation updates, if any.
    """

    sources: tuple[str, ...]
    shares: tuple[float, ...]
    options: GraftConfig
    probe: ProbeConfig
    layers: tuple[LayerSummary, ...]
    exact: bool
    parameters: int
    distil_loss: float | None = None

    @property
    def strategy(self) -> str:
        return self.options.strategy

    def with_source_names(self, sources: Sequence[str]) -> Self:
        """Returns a copy in which the sources have the names `sources`."""
        return self.model_copy(update={"sources": tuple(sources)})

    def summary(self) -> dict[str, Any]:
        """Returns the fields as JSON values, with source names in place of source indices."""
        layers = [self._summarize_layer(layer) for layer in self.layers]
        return {"strategy": self.strategy} | self.model_dump(mode="json") | {"layers": layers}

    def table(self) -> "pd.DataFrame":
        """Returns a data frame with one row for each layer."""
        import pandas as pd

        return pd.DataFrame(self.summary()["layers"]).set_index("layer")

    def _summarize_layer(self, layer: LayerSummary) -> dict[str, Any]:
        return {
            "layer": layer.layer,
            "units": layer.units,
            "how": layer.how,
            "copied": {self.sources[index]: count for index, count in layer.copied.items()},
            **layer.model_dump(include={"distilled", "frozen", "dormant", "exact"}),
            "kernels": {self.sources[index]: list(units) for index, units in layer.kernels.items()},
        }

    def _repr_html_(self) -> str:
        source_columns = [f"from {source}" for source in self.sources]
        header = ("layer", "units", "how", *source_columns, "frozen", "dormant", "exact")
        rows = [
            (
                layer.layer,
                layer.units,
                layer.how,
                *(format_units(layer.kernels.get(index, ())) for index in range(len(self.sources))),
                layer.frozen,
                layer.dormant,
                layer.exact,
            )
            for layer in self.layers
        ]
        exactness = "exact" if self.exact else "not exact"
        return formatting.render_block(
            f"Graft by {self.strategy}: {self.parameters:,} parameters, {exactness}",
            formatting.render_table(header, rows),
        )


def format_units(indices: Sequence[int], max_length: int = 40) -> str:
    """Formats the count of `indices` and their ranges, which are cut off after `max_length`.

    >>> format_units([0, 1, 2, 5]), format_units(range(0, 20, 2), 12), format_units([])
    ('4 (0-2, 5)', '10 (0, 2, 4, ...)', '0')
    """
    if not indices:
        return "0"
    ranges = textwrap.shorten(format_ranges(indices), max_length, placeholder=" ...")
    return f"{len(indices):,} ({ranges})"


def format_ranges(numbers: Iterable[int]) -> str:
    """Formats `numbers`, with consecutive ones as inclusive ranges.

    >>> format_ranges([0, 1, 2, 5, 7, 8])
    '0-2, 5, 7-8'
    """
    ranges = []
    for _, pairs in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ", ".join(ranges)
