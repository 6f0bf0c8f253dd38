"""Source selection: the feature and action distances, and the weight alpha between them."""

from jaxtransfer.selection.alpha import parse_alpha, parse_alphas
from jaxtransfer.selection.distances import action_distance, feature_distance
from jaxtransfer.selection.ranking import Candidate, Distances, Ranking

__all__ = [
    "Candidate",
    "Distances",
    "Ranking",
    "action_distance",
    "feature_distance",
    "parse_alpha",
    "parse_alphas",
]
