import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.replay import RolloutBatch, Transitions
from jaxtransfer.training import diagnostics
from tests import support

KEYS = {"q_value", "td_error", "grad_norm", "dormant_fraction"}
STATES = np.zeros((3, 1, 1, 3), np.float32)
ACTIONS = np.int32([0, 1, 0])
WEIGHTS = np.float32([1, 1, 0])


def compute_on_constant_network(preset, batch):
    """All weights are 0, so the online Q-values are the biases (1, 3), and the target's (2, 6)."""
    config = support.make_tiny_config(preset, changes={"agent.max_grad_norm": 0.1})
    agent, network = support.make_agent_and_network(config)
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), network.param_shapes)
    params["head"]["output"]["bias"] = np.float32([1, 3])
    state = agent.learner.init(params, jax.random.PRNGKey(0))
    state = state._replace(target_params=jax.tree.map(lambda leaf: 2 * leaf, params))

    def compute(state, batch):
        return diagnostics.compute_diagnostics(
            agent.learner, network, ("head/hidden",), state, batch
        )

    return jax.tree.map(float, support.jit_on_one_device(compute)(state, batch))


@pytest.mark.parametrize(
    ("preset", "batch"),
    [
        (
            "dqn",
            Transitions(
                STATES, ACTIONS, np.float32([1, -1, 50]), np.float32([0.5, 0, 1]), STATES, WEIGHTS
            ),
        ),
        ("pqn", RolloutBatch(STATES, ACTIONS, np.float32([4, -1, 50]), WEIGHTS)),
    ],
)
def test_diagnostics_match_hand_computed_values(preset, batch):
    # The valid TD errors are 3 and -4, so the unclipped gradient of the biases is (-6, 8) / 3.
    expected = {"q_value": 3, "td_error": 3.5, "grad_norm": 10 / 3, "dormant_fraction": 1}
    assert compute_on_constant_network(preset, batch) == pytest.approx(expected)


def test_dormant_fraction_compares_each_unit_with_its_layer():
    dense = jnp.float32([[0, 0.02, 0.04, 4], [0, 0.02, 0.04, -4], [9, 9, 9, 9]])
    feature_maps = jnp.zeros((3, 2, 2, 2)).at[0, 1, 1, 0].set(1e-6)
    compute = support.jit_on_one_device(diagnostics.compute_dormant_fraction)
    assert compute([dense, feature_maps], WEIGHTS > 0) == pytest.approx((2 + 1) / 6)


def test_log_has_diagnostics_after_the_first_update_and_training_is_unchanged(tmp_path):
    config = support.make_tiny_config("dqn", changes={"devices": 2, "replay.warmup_steps": 150})
    plain = jt.train(config, tmp_path / "plain", progress=False)
    run = jt.train(config.replace({"log.diagnostics": True}), tmp_path / "run", progress=False)
    support.assert_trees_equal(run.model.params, plain.model.params)
    rows = run.read_rows()
    assert [KEYS & row.keys() for row in rows] == [set(), KEYS, KEYS, KEYS]
    assert all(row["td_error"] > 0 and row["grad_norm"] > 0 for row in rows[1:])
    # CartPole pays 1 per step.
    assert [row["episode_length"] for row in rows] == [row["score"] for row in rows]
    assert rows[0]["learning_rate"] is None
    assert rows[-1]["learning_rate"] == pytest.approx(0.02 * config.agent.learning_rate)
