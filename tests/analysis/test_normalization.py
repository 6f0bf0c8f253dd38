from jaxtransfer.analysis import normalization
from jaxtransfer.config import games


def test_reference_scores_use_canonical_game_names():
    names = list(normalization.load_reference_scores())
    assert list(map(games.resolve_game, names)) == names
    assert len(names) == 57
    assert min(map(normalization.get_human_range, names)) > 0
