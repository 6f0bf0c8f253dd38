"""Compares with Stable-Baselines3 itself. Skipped unless it is installed."""

import gymnasium
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer import envs
from tests.importers.reference import assert_outputs_close

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sb3():
    return pytest.importorskip("stable_baselines3")


def make_vec_env(sb3, env_id, normalize=False):
    env = sb3.common.env_util.make_vec_env(env_id, n_envs=2, seed=0)
    return sb3.common.vec_env.VecNormalize(env, clip_obs=1.5) if normalize else env


@pytest.mark.parametrize(
    ("algorithm", "activation", "normalize"),
    [
        ("PPO", None, False),
        ("PPO", None, True),
        ("A2C", None, True),
        ("DQN", None, True),
        *(
            ("A2C", name, False)
            for name in ("ReLU", "ELU", "GELU", "LeakyReLU", "Mish", "SELU", "Sigmoid", "SiLU")
        ),
    ],
)
def test_mlp_outputs_match(sb3, torch, algorithm, activation, normalize, tmp_path):
    env = make_vec_env(sb3, "Acrobot-v1", normalize)
    options = (
        {"policy_kwargs": {"activation_fn": getattr(torch.nn, activation)}} if activation else {}
    )
    if algorithm == "PPO":
        options["n_steps"] = 64
    agent = getattr(sb3, algorithm)("MlpPolicy", env, seed=0, **options).learn(128)
    agent.save(tmp_path / "agent.zip")
    states = np.random.default_rng(0).normal(size=(32, 6)).astype(np.float32)
    inputs = torch.as_tensor(env.normalize_obs(states) if normalize else states)
    policy = agent.policy
    with torch.no_grad():
        if algorithm == "DQN":
            expected = agent.q_net(inputs)
        else:
            expected = policy.action_net(policy.mlp_extractor.forward_actor(inputs))

    statistics_path = tmp_path / "statistics.pkl" if normalize else None
    if normalize:
        env.save(statistics_path)
    model = jt.import_model(tmp_path / "agent.zip", "Acrobot", vec_normalize=statistics_path)
    assert_outputs_close(model.q_values(states), expected.numpy())
    if normalize and algorithm != "DQN":
        with pytest.raises(jt.InputError, match="trained under VecNormalize"):
            jt.import_model(tmp_path / "agent.zip", "Acrobot")


@pytest.mark.parametrize("game", ["Breakout", "Qbert", "Asterix"])
def test_atari_states_match_the_wrappers(sb3, game, tmp_path):
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    reference = sb3.common.env_util.make_atari_env(
        f"{game}NoFrameskip-v4", wrapper_kwargs={"noop_max": 1}
    )
    reference = sb3.common.vec_env.VecFrameStack(reference, 4)
    sb3.DQN("CnnPolicy", reference, buffer_size=1).save(tmp_path / "agent.zip")
    protocol = jt.import_model(tmp_path / "agent.zip", game, {"env.noop_max": 1}).card.protocol
    states = []
    actions = []
    select_actions = envs.make_random_policy(reference.action_space.n, 0)

    def record_step(state):
        states.append(state[0])
        actions.append(select_actions(state))
        return actions[-1]

    with envs.make_envs(game, protocol, [0]) as env:
        [episode] = envs.play_episodes(env, record_step, 4, episodes=1)
    observation = reference.reset()
    for state, action in zip(states, actions, strict=True):
        # The two libraries convert to grayscale and max-pool in opposite orders.
        assert np.abs(np.moveaxis(observation[0], -1, 0) - state.astype(int)).mean() < 0.5
        observation, _, _, [info] = reference.step(action)
    assert info["episode"]["r"] == episode.score
