import pickle

import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.importers import pytorch
from jaxtransfer.initialization.unit_scoring import find_dormant_units
from jaxtransfer.storage import hub
from tests.importers.reference import (
    apply_torch_network,
    assert_outputs_close,
    make_state_dict,
    sample_he_normal,
)
from tests.importers.serializers import SB3_DQN_LAYERS, list_sb3_layer_names, serialize_sb3


def test_dqn_import_uses_online_network(import_bytes, serialize_torch, pong_states):
    online = make_state_dict(SB3_DQN_LAYERS)
    target = make_state_dict(list_sb3_layer_names("q_net_target.", "q_net_target.q_net.0"), seed=1)
    model = import_bytes(serialize_sb3(serialize_torch(target | online)))
    assert_outputs_close(model.q_values(pong_states), apply_torch_network(online, pong_states))
    protocol = model.card.protocol
    assert (protocol.sticky_actions, protocol.noop_max, protocol.fire_on_reset) == (0, 30, True)
    assert (protocol.life_reset, protocol.stack_per_life) == (True, True)
    assert (protocol.stack_padding, model.card.steps) == ("zeros", 1234)


def test_qr_dqn_import_transposes_quantiles_and_actions(import_bytes, serialize_torch, pong_states):
    layer_names = list_sb3_layer_names("quantile_net.", "quantile_net.quantile_net.0")
    state_dict = make_state_dict(layer_names, 5 * 6)
    expected = apply_torch_network(state_dict, pong_states).reshape(-1, 5, 6).mean(axis=1)
    model = import_bytes(serialize_sb3(serialize_torch(state_dict)))
    assert_outputs_close(model.q_values(pong_states), expected)


def test_ppo_import_uses_actor(import_bytes, serialize_torch, pong_states):
    actor = make_state_dict(list_sb3_layer_names("", "action_net"))
    critic = make_state_dict(list_sb3_layer_names("vf_", "value_net"), output_count=1, seed=1)
    model = import_bytes(serialize_sb3(serialize_torch(critic | actor)))
    assert model.card.network.head.kind == "policy"
    assert_outputs_close(model.q_values(pong_states), apply_torch_network(actor, pong_states))


def test_mlp_import_accepts_unstacked_observations(import_bytes, serialize_torch):
    rng = np.random.default_rng(0)
    state_dict = {}
    for index, (input_size, units) in enumerate([(4, 9), (9, 8), (8, 2)]):
        name = f"q_net.q_net.{2 * index}"
        state_dict[f"{name}.weight"] = sample_he_normal(rng, (units, input_size), input_size)
        state_dict[f"{name}.bias"] = sample_he_normal(rng, units, 50)
    states = sample_he_normal(rng, (4, 4), 1)
    model = import_bytes(serialize_sb3(serialize_torch(state_dict)), "CartPole-v1")
    assert_outputs_close(model.q_values(states), apply_torch_network(state_dict, states))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"action_space": {"low": "[-1.]"}}, "action_space must be Discrete"),
        (
            {"policy_kwargs": {"features_extractor_class": "<class 'my.Impala'>"}},
            "features_extractor_class=Impala",
        ),
        ({"policy_kwargs": {"normalize_images": False}}, "normalize_images=False"),
        ({"policy_kwargs": {"activation_fn": "<class 'my.Tanh'>"}}, "activation_fn=.*my.Tanh"),
        (
            {"policy_class": {"__module__": "sb3_contrib.common.maskable.policies"}},
            "policy_class is from sb3_contrib.common.maskable",
        ),
    ],
)
def test_import_rejects_unsupported_options(import_bytes, serialize_torch, metadata, message):
    state_dict = make_state_dict(list_sb3_layer_names("", "mlp_extractor.policy_net.0"))
    for name, units in {"action_net": 6, "value_net": 1}.items():
        state_dict[f"{name}.weight"] = np.ones((units, 6))
        state_dict[f"{name}.bias"] = np.ones(units)
    with pytest.raises(jt.InputError, match=message):
        import_bytes(serialize_sb3(serialize_torch(state_dict), **metadata))


class RunningMeanStd:
    def __init__(self, size):
        self.mean = np.arange(size, dtype=float)
        self.var = np.full(size, 3.0)


class VecNormalize:
    """Has the pickled attributes of the real class that determine the observations."""

    def __init__(self, **attributes):
        defaults = {"obs_rms": RunningMeanStd(4), "clip_obs": 0.75, "epsilon": 1, "norm_obs": True}
        vars(self).update(defaults | attributes)


MLP_SHAPES = {
    "mlp_extractor.policy_net.0": (9, 4),
    "mlp_extractor.policy_net.2": (8, 9),
    "action_net": (2, 8),
    "value_net": (1, 8),
}
MLP_STATES = np.random.default_rng(0).normal(1, 2, (16, 4)).astype(np.float32)
ORIGINAL_OBSERVATION = {"_last_original_obs": {":serialized:": ""}}


@pytest.fixture
def mlp_state_dict(monkeypatch):
    """The weights of a default PPO policy for CartPole, which replace those of any archive."""
    rng = np.random.default_rng(0)
    state_dict = {}
    for name, shape in MLP_SHAPES.items():
        state_dict[f"{name}.weight"] = sample_he_normal(rng, shape, shape[1])
        state_dict[f"{name}.bias"] = sample_he_normal(rng, shape[0], 5)
    monkeypatch.setattr(pytorch, "load_arrays", lambda _: state_dict)
    return state_dict


def apply_tanh_policy(state_dict, x):
    for name in list(MLP_SHAPES)[:3]:
        y = x @ state_dict[f"{name}.weight"].T + state_dict[f"{name}.bias"]
        x = np.tanh(y)
    return y


@pytest.fixture
def import_normalized(tmp_path, mlp_state_dict):
    def import_normalized(wrapper):
        (tmp_path / "ppo.zip").write_bytes(serialize_sb3(b"", **ORIGINAL_OBSERVATION))
        (tmp_path / "statistics.pkl").write_bytes(pickle.dumps(wrapper))
        return jt.import_model(
            tmp_path / "ppo.zip", "CartPole", vec_normalize=tmp_path / "statistics.pkl"
        )

    return import_normalized


def test_ppo_mlp_import_uses_tanh_by_default(import_bytes, mlp_state_dict):
    model = import_bytes(serialize_sb3(b""), "CartPole")
    assert_outputs_close(model.q_values(MLP_STATES), apply_tanh_policy(mlp_state_dict, MLP_STATES))


def test_ppo_import_requires_the_statistics_of_vec_normalize(import_bytes, mlp_state_dict):
    with pytest.raises(jt.InputError, match=r"trained under VecNormalize.*--vec-normalize"):
        import_bytes(serialize_sb3(b"", **ORIGINAL_OBSERVATION), "CartPole")


def test_vec_normalize_statistics_survive_saving_and_grafting(
    import_normalized, mlp_state_dict, tmp_path
):
    import_normalized(VecNormalize()).save(tmp_path / "ppo.safetensors")
    model = jt.load_model(tmp_path / "ppo.safetensors")
    inputs = np.clip((MLP_STATES - [0, 1, 2, 3]) / 2, -0.75, 0.75)
    assert_outputs_close(model.q_values(MLP_STATES), apply_tanh_policy(mlp_state_dict, inputs))
    graft, _ = jt.graft("CartPole", model, strategy="finetune", states=16)
    assert_outputs_close(graft.features(MLP_STATES, "dense_2"), model.features(MLP_STATES))


def test_vec_normalize_of_rewards_leaves_inputs_unchanged(import_normalized, mlp_state_dict):
    model = import_normalized(VecNormalize(norm_obs=False))
    assert_outputs_close(model.q_values(MLP_STATES), apply_tanh_policy(mlp_state_dict, MLP_STATES))


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ({"mean": 0}, "a file that VecNormalize.save wrote"),
        (VecNormalize(obs_rms=RunningMeanStd(2)), "statistics of 2 values"),
        (VecNormalize(obs_rms={"goal": RunningMeanStd(4)}), "Dict observation"),
    ],
)
def test_import_rejects_unusable_statistics(import_normalized, wrapper, message):
    with pytest.raises(jt.InputError, match=message):
        import_normalized(wrapper)


def test_hub_import_uses_the_statistics_beside_the_agent(import_normalized, tmp_path, monkeypatch):
    expected = import_normalized(VecNormalize())
    url = "hf://lab/ppo/ppo.zip"
    names = {url: "ppo.zip", "hf://lab/ppo/vec_normalize.pkl": "statistics.pkl"}
    monkeypatch.setattr(hub, "download_file", lambda url: tmp_path / names[url])
    model = jt.import_model(url, "CartPole")
    assert (model.name, model.hash) == (url, expected.hash)


def test_negative_tanh_unit_is_not_dormant(import_bytes, mlp_state_dict):
    mlp_state_dict["mlp_extractor.policy_net.0.bias"][:2] = -100, 0
    mlp_state_dict["mlp_extractor.policy_net.0.weight"][1] = 0
    model = import_bytes(serialize_sb3(b""), "CartPole")
    is_dormant = find_dormant_units(model, MLP_STATES)["column_0/dense_0"]
    assert np.flatnonzero(is_dormant).tolist() == [1]
