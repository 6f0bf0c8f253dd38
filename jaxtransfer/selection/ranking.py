"""Ranks sources by their measured distances, for any alpha.

The field names of these dataclasses are the keys in manifests and in `--json` output.
"""

import dataclasses
import itertools
import statistics
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from jaxtransfer import formatting
from jaxtransfer.selection.alpha import DEFAULT_ALPHA, Alpha, parse_alpha, parse_alphas

if TYPE_CHECKING:
    import pandas as pd

_TIE_DECIMALS = 12  # Distances that are equal to this many decimals are tied.


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One source with both of its distances to the target."""

    name: str
    game: str
    feature_distance: float
    action_distance: float

    def get_distance(self, alpha: float) -> float:
        """Returns the combined distance at `alpha` (Eq. 17 of the paper)."""
        distance = alpha * self.feature_distance + (1 - alpha) * self.action_distance
        return round(distance, _TIE_DECIMALS)


@dataclasses.dataclass(frozen=True)
class Ranking:
    """The order of the sources at one alpha.

    Attributes:
        alpha: The numeric weight of the feature distance.
        setting: The requested alpha, which may be `actions` or `features`.
        order: The sources' names, nearest first. Ties are broken by the sum of both distances,
            then by name.
        distances: The combined distance of each source in `order`.
        ties: The groups of sources with equal combined distances.
    """

    alpha: float
    setting: Alpha
    order: list[str]
    distances: list[float]
    ties: list[list[str]]

    @property
    def best(self) -> str:
        """The name of the nearest source."""
        return self.order[0]

    def _repr_html_(self) -> str:
        rows = zip(self.order, (f"{distance:.3f}" for distance in self.distances), strict=True)
        return formatting.render_block(
            f"Sources at alpha = {self.alpha:.3g}, nearest first",
            formatting.render_table(("source", "distance"), rows),
            *(formatting.render_paragraph(f"Tied: {', '.join(names)}.") for names in self.ties),
        )


@dataclasses.dataclass(frozen=True)
class Distances:
    """Both distances from each source to one target. Ranking needs no further measurement.

    Attributes:
        game: The target.
        sources: The measured sources.
        excluded: By name, the reason why each of the other sources was excluded.
        target_steps: The agent steps on the target that the measurement took.
    """

    HEADER: ClassVar = ("source", "game", "features", "actions", "distance")

    game: str
    sources: tuple[Candidate, ...]
    excluded: Mapping[str, str] = dataclasses.field(default_factory=dict)
    target_steps: int = 0

    def rank(self, alpha: float | str = DEFAULT_ALPHA) -> Ranking:
        """Sorts the sources by their combined distance.

        Args:
            alpha: The weight of the feature distance, in [0, 1]. `actions` and `features` set it
                to the mean of that distance over the sources (Eq. 20 of the paper).

        Returns:
            The ranking, which does not depend on the order of `sources`.
        """
        setting = parse_alpha(alpha)
        weight = self._resolve_alpha(setting)
        ordered = sorted(
            self.sources,
            key=lambda source: (source.get_distance(weight), source.get_distance(0.5), source.name),
        )
        by_distance = itertools.groupby(ordered, key=lambda source: source.get_distance(weight))
        groups = [[source.name for source in group] for _, group in by_distance]
        return Ranking(
            alpha=weight,
            setting=setting,
            order=[source.name for source in ordered],
            distances=[source.get_distance(weight) for source in ordered],
            ties=[group for group in groups if len(group) > 1],
        )

    def winners(self) -> list[tuple[str, float, float]]:
        """Partitions the range of alpha by the nearest source.

        Returns:
            `(name, start, end)` for each nonempty interval of [0, 1], in increasing order.
        """
        by_name = {source.name: source for source in self.sources}
        nearest = by_name[self.rank(0).best]
        start = 0.0
        intervals = []
        while True:
            crossovers = [
                (_compute_crossover_alpha(nearest, source), source.feature_distance, source.name)
                for source in self.sources
                if source.get_distance(1) < nearest.get_distance(1)
            ]
            if not crossovers:
                break
            end, _, next_name = min(crossovers)
            intervals.append((nearest.name, start, end))
            nearest = by_name[next_name]
            start = end
        intervals.append((nearest.name, start, 1.0))
        return [(name, start, end) for name, start, end in intervals if start < end]

    def table(self, alpha: float | str = DEFAULT_ALPHA) -> "pd.DataFrame":
        """Tabulates the sources, nearest first.

        Args:
            alpha: As in `rank`.

        Returns:
            A data frame indexed by name, with both distances and the combined `distance`.
        """
        import pandas as pd

        ranking = self.rank(alpha)
        frame = pd.DataFrame(self.sources).set_index("name").loc[ranking.order]
        return frame.assign(distance=ranking.distances)

    def summary(self, alphas: Iterable[float | str] = (DEFAULT_ALPHA,)) -> dict[str, Any]:
        """Summarizes the measurement for JSON output.

        Args:
            alphas: The alphas, or ranges of them, at which to rank.

        Returns:
            The fields, with `rankings` and `winners`.
        """
        rankings = [self.rank(alpha) for entry in alphas for alpha in parse_alphas(entry)]
        return dataclasses.asdict(self) | {
            "rankings": [dataclasses.asdict(ranking) for ranking in rankings],
            "winners": [
                {"name": name, "from": start, "to": end} for name, start, end in self.winners()
            ],
        }

    def format_rows(self, ranking: Ranking) -> list[tuple[str, ...]]:
        """Returns one row of text under `HEADER` for each source of `ranking`, with ties marked."""
        by_name = {source.name: source for source in self.sources}
        tied_names = set().union(*ranking.ties)
        rows: list[tuple[str, ...]] = []
        for name in ranking.order:
            source = by_name[name]
            distance = f"{source.get_distance(ranking.alpha):.3f}"
            if name in tied_names:
                distance += " (tie)"
            terms = (f"{source.feature_distance:.3f}", f"{source.action_distance:.3f}")
            rows.append((name, source.game, *terms, distance))
        return rows

    def format_remarks(self) -> list[str]:
        """Returns a sentence for each interval of `winners`, and for each excluded source."""
        intervals = [
            f"{name} is nearest for alpha from {start:.3g} to {end:.3g}."
            for name, start, end in self.winners()
        ]
        return intervals + self.format_exclusions()

    def format_exclusions(self) -> list[str]:
        """Returns a sentence for each excluded source."""
        return [f"{name} is excluded: {reason}." for name, reason in self.excluded.items()]

    def _resolve_alpha(self, alpha: Alpha) -> float:
        if alpha == "actions":
            return statistics.fmean(source.action_distance for source in self.sources)
        if alpha == "features":
            return statistics.fmean(source.feature_distance for source in self.sources)
        return alpha

    def _repr_html_(self) -> str:
        ranking = self.rank()
        return formatting.render_block(
            f"Sources for {self.game} at alpha = {ranking.alpha:.3g}, nearest first",
            formatting.render_table(self.HEADER, self.format_rows(ranking)),
            *map(formatting.render_paragraph, self.format_remarks()),
        )


def _compute_crossover_alpha(first: Candidate, second: Candidate) -> float:
    """Returns the alpha at which two sources have the same combined distance."""
    action_gap = second.action_distance - first.action_distance
    return action_gap / (action_gap + first.feature_distance - second.feature_distance)
