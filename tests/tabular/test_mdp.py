import numpy as np
import pytest

from jaxtransfer import InputError, tabular

VALID_FIELDS = {
    "transitions": np.ones((1, 1, 1)),
    "rewards": np.ones((1, 1)),
    "terminal": np.array([False]),
    "discount": 0.9,
}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"transitions": np.full((1, 1, 1), 0.5)}, "probability distribution"),
        ({"transitions": np.ones((1, 2, 1))}, r"transitions.shape=\(1, 2, 1\)"),
        ({"rewards": np.ones(1)}, r"rewards.shape=\(1,\)"),
        ({"discount": 2}, "discount=2"),
    ],
)
def test_mdp_rejects_invalid_field(fields, pattern):
    with pytest.raises(InputError, match=pattern):
        tabular.MDP(**VALID_FIELDS | fields)
