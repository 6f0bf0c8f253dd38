"""The decision rule of `auto`, which selects one source, or none, from linear probe results."""

import dataclasses
from typing import Any, ClassVar

import pydantic

from jaxtransfer import formatting

MIN_R2_GAIN = 0.05
"""The minimum gain in R² over random initialization, for a source from another game."""

MIN_REWARD_COUNT = 20
"""With fewer nonzero rewards, a probe may fit by chance."""

_STORED_KEYS = {"r2": "foresight", "random_r2": "untrained", "probe_results": "prospects"}
"""The JSON key of each field whose name differs in manifests and in `--json` output."""

_STORED_FORMAT = pydantic.ConfigDict(
    alias_generator=lambda name: _STORED_KEYS.get(name, name), serialize_by_alias=True
)


@pydantic.with_config(_STORED_FORMAT)
@dataclasses.dataclass(frozen=True)
class ProbeResult:
    """The linear probe of one source on the target.

    Attributes:
        name: The source's name.
        game: The source's game.
        r2: The cross-validated R² with which its features predict the target's returns.
        random_r2: The mean R² of randomly initialized networks of the same architecture.
        trained: False for initial weights, such as a new graft, that have not trained on `game`.
    """

    name: str
    game: str
    r2: float
    random_r2: float
    trained: bool = True

    @property
    def r2_gain(self) -> float:
        """The gain in R² over random initialization."""
        return self.r2 - self.random_r2


@pydantic.with_config(_STORED_FORMAT)
@dataclasses.dataclass(frozen=True)
class AutoDecision:
    """The measurements of `auto` on one target, and the selection that follows from them.

    Attributes:
        game: The target.
        probe_results: The probe result of each source.
        rewards: The number of steps with a nonzero reward.
        target_steps: The agent steps of random play on the target.
    """

    HEADER: ClassVar = ("source", "game", "probe R²", "random init R²", "gain")

    game: str
    probe_results: tuple[ProbeResult, ...]
    rewards: int
    target_steps: int

    @property
    def ranked_results(self) -> list[ProbeResult]:
        """The results, best first: sources trained on the target, then by gain, then by name."""
        return sorted(
            self.probe_results,
            key=lambda result: (not self._is_target_trained(result), -result.r2_gain, result.name),
        )

    @property
    def source(self) -> str | None:
        """The name of the selected source, or None to train from scratch."""
        best = self.ranked_results[0]
        passes_thresholds = self.rewards >= MIN_REWARD_COUNT and best.r2_gain >= MIN_R2_GAIN
        return best.name if self._is_target_trained(best) or passes_thresholds else None

    @property
    def reason(self) -> str:
        """A sentence that explains the selection."""
        best = self.ranked_results[0]
        if self._is_target_trained(best):
            return f"auto selects {best.name}, which has trained on this game."
        if self.source:
            return (
                f"auto selects {best.name}: its linear probe R² is {best.r2:.2f}, "
                f"against {best.random_r2:.2f} with random initialization."
            )
        if self.rewards < MIN_REWARD_COUNT:
            return (
                f"auto selects scratch: {self.target_steps:,} steps of random play gave "
                f"{self.rewards} nonzero rewards, and the linear probe requires {MIN_REWARD_COUNT}."
            )
        return (
            "auto selects scratch: no source's linear probe R² has a gain over random "
            f"initialization of at least {MIN_R2_GAIN}."
        )

    def format_rows(self) -> list[tuple[str, ...]]:
        """Returns one row of text under `HEADER` for each source, best first."""
        return [
            (
                result.name,
                result.game,
                f"{result.r2:.3f}",
                f"{result.random_r2:.3f}",
                f"{result.r2_gain:+.3f}",
            )
            for result in self.ranked_results
        ]

    def summary(self) -> dict[str, Any]:
        """Returns the fields under their stored keys, with `source` and `reason`."""
        fields = pydantic.TypeAdapter(AutoDecision).dump_python(self)
        return fields | {"source": self.source, "reason": self.reason}

    def _is_target_trained(self, result: ProbeResult) -> bool:
        return result.trained and result.game == self.game

    def _repr_html_(self) -> str:
        return formatting.render_block(
            f"Linear probe of returns on {self.game}",
            formatting.render_table(self.HEADER, self.format_rows()),
            formatting.render_paragraph(self.reason),
        )
