import subprocess
import sys
import threading
import types

import jax
import numpy as np
import optax
import pytest

from jaxtransfer.config.code_digest import compute_code_digest

SOURCE = """
import flax.linen as nn
import jax

SCALE = 2
SETTINGS = {"names": {"a", "b", "c"}, "rate": 1}

@jax.jit
def double(x):
    return x * SCALE

class Torso(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Dense(self.width)(x))

TORSO = Torso(4)

def unused():
    return 5

def compute(x, offset=6):
    return [double(y) + offset + SETTINGS["rate"] for y in x], TORSO, compute
"""


def compute_source_digest(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return compute_code_digest(names["compute"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "SCALE = 2.0"),
        ("x * SCALE", "x / SCALE"),
        ('"rate": 1', '"rate": 7'),
        ("nn.relu", "nn.gelu"),
        ("Torso(4)", "Torso(5)"),
        ("offset=6", "offset=7"),
        ("+ offset", "- offset"),
    ],
)
def test_digest_changes_with_the_behavior(old, new):
    assert compute_source_digest(SOURCE.replace(old, new)) != compute_source_digest(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return 5", "return 6"),
        ("offset=6):", 'offset=6):\n    """Text."""\n    # A comment.'),
        ("import jax\n", "import jax\n\n\n"),
    ],
)
def test_digest_ignores_other_edits(old, new):
    assert compute_source_digest(SOURCE.replace(old, new)) == compute_source_digest(SOURCE)


@pytest.mark.parametrize(
    "build",
    [
        optax.adam,
        lambda value: optax.contrib.muon(1e-3, weight_decay=value),
        lambda value: optax.sgd(optax.cosine_decay_schedule(value, 10)),
        lambda value: optax.MultiSteps(optax.adam(value), 2),
        lambda value: np.full(3, value),
        lambda value: jax.random.key(int(100 * value)),
        lambda value: types.SimpleNamespace(lock=threading.Lock(), value=value),
    ],
)
def test_digest_depends_on_the_arguments_of_library_objects(build):
    first, second, other = (compute_code_digest(build(value)) for value in (0.1, 0.1, 0.2))
    assert first == second != other


def test_digest_covers_only_the_used_attributes_of_a_user_module():
    helpers = types.ModuleType("helpers")
    vars(helpers).update(__file__="/project/helpers.py", rate=1, other=1)

    def get_rate():
        return helpers.rate

    expected = compute_code_digest(get_rate)
    helpers.other = 2
    assert compute_code_digest(get_rate) == expected
    helpers.rate = 2
    assert compute_code_digest(get_rate) != expected


@pytest.mark.slow
def test_digest_is_equal_in_another_process():
    script = f"""{SOURCE}
import optax
from jaxtransfer.config.code_digest import compute_code_digest
TORSO.init(jax.random.key(0), double(jax.numpy.ones((1, 2))))
print(compute_code_digest(compute), compute_code_digest(optax.contrib.muon(0.1)))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    muon_digest = compute_code_digest(optax.contrib.muon(0.1))
    assert output.split() == [compute_source_digest(SOURCE), muon_digest]


def test_digest_depends_on_the_order_of_parameters():
    assert compute_code_digest(lambda a, b: a - b) != compute_code_digest(lambda b, a: a - b)


def test_digest_depends_on_constants():
    assert compute_code_digest(lambda x: 2 * x) != compute_code_digest(lambda x: 3 * x)
