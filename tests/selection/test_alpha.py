import pytest

from jaxtransfer import InputError
from jaxtransfer.selection import parse_alphas


def test_parse_alphas_expands_inclusive_range_without_rounding_error():
    assert parse_alphas("0:1:0.05") == [step / 20 for step in range(21)]
    assert parse_alphas("0:1:0.4") == [0, 0.4, 0.8]


def test_parse_alphas_normalizes_names():
    assert parse_alphas(" Features ") == ["features"]


@pytest.mark.parametrize(
    "alpha", ["1.5", -0.1, "nan", "inf", "", "0,5", "action", "0:1", "1:0:0.1", "0:1:0", "0:1:1e-9"]
)
def test_parse_alphas_rejects_invalid_value(alpha):
    with pytest.raises(InputError, match=f"alpha ?= ?{alpha!r}"):
        parse_alphas(alpha)
