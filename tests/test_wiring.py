import numpy as np
import pytest

from jaxtransfer.errors import InputError
from jaxtransfer.wiring import Wiring


def test_sequential_rejects_incompatible_layer_sizes():
    params = {"a": {"kernel": np.zeros((2, 3))}, "b": {"kernel": np.zeros((4, 1))}}
    with pytest.raises(InputError, match="b has 4 inputs, which is not a multiple of the 3 units"):
        Wiring.sequential(params, ["a", "b"])
