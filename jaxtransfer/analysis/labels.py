"""Short labels for the rows of tables and the lines of figures. An arm's name stays its key."""

import collections
import itertools
from collections.abc import Iterable, Sequence

from jaxtransfer.analysis import naming
from jaxtransfer.analysis.arms import Arm

ALPHA = "alpha"
"""The key of a study's alphas, where a key of its grid could also stand."""

_MIN_RANGE_LENGTH = 3
_MAX_LISTED_SOURCES = 3
_MAX_NAMES_WITH_SOURCES = 10


def sort_values(values: Iterable[str]) -> list[str]:
    """Returns the distinct `values`: numbers in increasing order, then the rest alphabetically.

    >>> sort_values(["actions", "0.5", "1e-05", "0.5"])
    ['1e-05', '0.5', 'actions']
    """
    numbers = {value: naming.parse_number(value) for value in values}
    return sorted(numbers, key=lambda value: (numbers[value] is None, numbers[value] or 0, value))


def abbreviate_paths(paths: Iterable[str], separator: str, min_parts: int) -> dict[str, str]:
    """Maps each path to its shortest suffix of at least `min_parts` parts that no other has.

    >>> abbreviate_paths(["agent.loss", "graft.states", "probe.states"], ".", 1)
    {'agent.loss': 'loss', 'graft.states': 'graft.states', 'probe.states': 'probe.states'}
    """
    suffixes = {}
    for path in paths:
        parts = path.split(separator)
        lengths = range(min_parts, len(parts))
        suffixes[path] = [*(separator.join(parts[-length:]) for length in lengths), path]
    counts = collections.Counter(itertools.chain.from_iterable(suffixes.values()))
    return {
        path: next((suffix for suffix in candidates if counts[suffix] == 1), path)
        for path, candidates in suffixes.items()
    }


class Labeler:
    """Abbreviates sources, keys and alphas as far as they stay distinct among `arms`.

    Attributes:
        alphas: The alphas of all arms, sorted.
        sources: The short name of each source.
        keys: The short name of each setting in which arms differ.
        omits_sources: Whether labels omit even a single source. They do if arms have many names,
            as in a suite, although each strategy has only one arm per game and settings.
    """

    def __init__(self, arms: Sequence[Arm]) -> None:
        self.alphas = sort_values(alpha for arm in arms for alpha in arm.alphas)
        sources = abbreviate_paths({name for arm in arms for name in arm.source_names}, "/", 2)
        self.sources = {name: short.removesuffix(".safetensors") for name, short in sources.items()}
        self.keys = abbreviate_paths({key for arm in arms for key in arm.setting_values}, ".", 1)
        self._alpha_indices = {alpha: index for index, alpha in enumerate(self.alphas)}
        self._source_lists = collections.defaultdict(set)
        for arm in arms:
            self._source_lists[arm.strategy].add(arm.sources)
        transfers = [arm for arm in arms if arm.sources]
        rules = {(arm.game, arm.strategy, arm.settings) for arm in transfers}
        name_count = len({arm.name for arm in transfers})
        self.omits_sources = len(rules) == len(transfers) and name_count > _MAX_NAMES_WITH_SOURCES
        counts = collections.Counter((arm.game, self._abbreviate_name(arm)) for arm in arms)
        self._ambiguous_arms = {
            arm for arm in arms if counts[arm.game, self._abbreviate_name(arm)] > 1
        }

    def format_arm(self, arm: Arm, omitted_key: str = "") -> str:
        """Returns a label that is unique within the arm's game, unless a key is omitted."""
        return arm.name if arm in self._ambiguous_arms else self._abbreviate_name(arm, omitted_key)

    def format_rule(self, arm: Arm, alphas: Sequence[str], omitted_key: str = "") -> str:
        """Returns the label of the arm's strategy and settings at `alphas`, for any sources."""
        name = arm.strategy if omitted_key == ALPHA else self._append_alphas(arm.strategy, alphas)
        return naming.append_settings(name, self._format_settings(arm, omitted_key))

    def format_strategy(self, arm: Arm) -> str:
        """Returns the arm's label without its sources and alphas."""
        if arm in self._ambiguous_arms or not arm.name.startswith(f"{arm.strategy} from "):
            return self.format_arm(arm)
        return self.format_rule(arm, ())

    def format_sources(self, arm: Arm) -> str:
        """Lists the arm's nearest sources, and counts the rest."""
        names = [self.sources[name] for name in arm.source_names]
        if len(names) > _MAX_LISTED_SOURCES:
            count = _MAX_LISTED_SOURCES - 1
            names[count:] = [f"{len(names) - count} more"]
        return " + ".join(names)

    def format_alphas(self, alphas: Iterable[str]) -> str:
        """Lists `alphas`, with a range for three or more that are consecutive in the study."""
        indices = sorted(self._alpha_indices[alpha] for alpha in alphas)

        def get_range_id(item: tuple[int, int]) -> int | str:
            position, index = item
            alpha = self.alphas[index]
            return alpha if naming.parse_number(alpha) is None else index - position

        phrases = []
        for _, items in itertools.groupby(enumerate(indices), get_range_id):
            values = [self.alphas[index] for _, index in items]
            is_range = len(values) >= _MIN_RANGE_LENGTH
            phrases += [f"{values[0]} to {values[-1]}"] if is_range else values
        return ", ".join(phrases)

    def _append_alphas(self, name: str, alphas: Sequence[str]) -> str:
        if alphas and len(self.alphas) > 1:
            return f"{name}, alpha {self.format_alphas(alphas)}"
        return name

    def _format_settings(self, arm: Arm, omitted_key: str) -> str:
        values = arm.setting_values
        return naming.format_settings(
            {self.keys[key]: values[key] for key in values if key != omitted_key}
        )

    def _abbreviate_name(self, arm: Arm, omitted_key: str = "") -> str:
        """Abbreviates the parts that `naming` has generated, and keeps those of the user."""
        settings = self._format_settings(arm, omitted_key)
        if arm.name == arm.settings:
            return settings or arm.strategy
        name = arm.name.replace(
            naming.append_settings("", arm.settings), naming.append_settings("", settings)
        )
        origin = naming.format_arm_name(arm.strategy, arm.source_names)
        if not (arm.sources and name.startswith(origin)):
            return name
        suffix = name.removeprefix(origin)
        short_origin = naming.format_arm_name(arm.strategy, [self.format_sources(arm)])
        if len(arm.source_names) == 1 and not self.omits_sources:
            return short_origin + suffix
        suffix = suffix.replace(naming.format_alpha_suffix(" ".join(arm.alphas)), "")
        if len(self._source_lists[arm.strategy]) == 1 and len(self.alphas) < 2:
            return short_origin + suffix
        return self._append_alphas(arm.strategy, arm.alphas) + suffix
