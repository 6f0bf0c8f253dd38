import itertools

import numpy as np
import pytest

from jaxtransfer.selection import Candidate, Distances


def make_distances(**sources):
    """Builds `Distances` from a pair (feature distance, action distance) for each source."""
    return Distances("Pong", tuple(Candidate(name, name, *pair) for name, pair in sources.items()))


def test_rank_follows_equations_17_and_20():
    distances = make_distances(a=(0.8, 0.0), b=(0.2, 0.4), c=(0.5, 0.5))
    assert distances.rank(0.25).distances == [0.2, 0.35, 0.5]
    assert [distances.rank(alpha).best for alpha in (0, 1)] == ["a", "b"]
    assert distances.rank().alpha == pytest.approx(0.3)
    assert distances.rank("features").alpha == pytest.approx(0.5)
    assert distances.winners() == [("a", 0, pytest.approx(0.4)), ("b", pytest.approx(0.4), 1)]
    assert distances.table(1).index.tolist() == ["b", "c", "a"]


def test_rank_lists_ties_independently_of_input_order():
    sources = {"a": (0.5, 0.1), "b": (0.3, 0.1), "c": (0.3, 0.1), "d": (0.0, 0.2)}
    for items in itertools.permutations(sources.items()):
        ranking = make_distances(**dict(items)).rank(0)
        assert ranking.order == ["b", "c", "a", "d"]
        assert ranking.ties == [["b", "c", "a"]]


def test_winners_assigns_unit_interval_to_single_source():
    assert make_distances(only=(0.3, 0.0)).winners() == [("only", 0, 1)]


@pytest.mark.parametrize("seed", range(20))
def test_winners_are_nearest_throughout_their_intervals(seed):
    pairs = np.random.default_rng(seed).integers(6, size=(6, 2)) / 5
    distances = make_distances(**{f"s{i}": pair for i, pair in enumerate(pairs.tolist())})
    names, starts, ends = zip(*distances.winners(), strict=True)
    assert (0, *ends) == (*starts, 1)
    for name, start, end in zip(names, starts, ends, strict=True):
        for fraction in (0.01, 0.99):
            assert distances.rank(start + fraction * (end - start)).best == name
