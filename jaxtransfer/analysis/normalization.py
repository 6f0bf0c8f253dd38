"""Human-normalized scores: 0 is a random policy, and 1 a professional human tester."""

import functools
import math
import tomllib
from importlib import resources
from typing import Any

REFERENCE_SCORES_CITATION = (
    "the Atari-57 reference scores in google-deepmind/dqn_zoo (atari_data.py)"
)


@functools.cache
def load_reference_scores() -> dict[str, dict[str, float]]:
    """Returns the `random` and the `human` score of each game."""
    return tomllib.loads(resources.files(__package__).joinpath("human.toml").read_text())


def has_reference_scores(game: str) -> bool:
    return game in load_reference_scores()


def get_human_range(game: str) -> float:
    """Returns the human score minus the random score, or NaN if `game` has no reference scores."""
    scores = load_reference_scores().get(game)
    return scores["human"] - scores["random"] if scores else math.nan


def normalize_score(game: str, score: Any) -> Any:
    """Normalizes a score or an array of scores. Returns NaN if `game` has no reference scores.

    >>> normalize_score("Pong", 14.6), normalize_score("CartPole", 500)
    (1.0, nan)
    """
    random_score = load_reference_scores().get(game, {}).get("random", 0)
    return (score - random_score) / get_human_range(game)
