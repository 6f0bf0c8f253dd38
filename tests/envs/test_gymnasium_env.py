import importlib.util
import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import WrapperSpec

import jaxtransfer as jt
from jaxtransfer import envs
from jaxtransfer.config import ProtocolConfig
from tests import support
from tests.envs.factories import ReplayingEnv, register_game, register_space

BASE_NAMES = ("NOOP", "FIRE", "UP")
SHARED_ENV = ReplayingEnv()


class NamedEnv(ReplayingEnv):
    def __init__(self, names=BASE_NAMES):
        super().__init__(action_space=spaces.Discrete(3))
        self.get_action_meanings = lambda: list(names)


class MappedActions(gymnasium.ActionWrapper):
    def __init__(self, env, base_actions, names=None):
        super().__init__(env)
        self.action_space = spaces.Discrete(len(base_actions))
        self.action = base_actions.__getitem__
        if names:
            self.get_action_meanings = lambda: names


def make_env_with(**methods):
    env = ReplayingEnv()
    vars(env).update(methods)
    return env


def get_spec(game, **protocol):
    return envs.get_env_spec(game, ProtocolConfig(**protocol))


@pytest.mark.parametrize(
    ("make_env", "names", "base_actions"),
    [
        (NamedEnv, BASE_NAMES, [0, 1, 2]),
        (lambda: wrappers.ClipReward(NamedEnv(), 0, 1), BASE_NAMES, [0, 1, 2]),
        (lambda: wrappers.StickyAction(NamedEnv(), 0), BASE_NAMES, [0, 1, 2]),
        (lambda: MappedActions(NamedEnv(), [0, 2]), None, [0, 2]),
        (lambda: MappedActions(NamedEnv(), [2, 1, 0]), None, [2, 1, 0]),
        (lambda: MappedActions(NamedEnv(["NOOP"]), [1, 2], ["A", "B"]), ("A", "B"), [1, 2]),
        (lambda: NamedEnv(["NOOP"]), None, [0, 1, 2]),
        (lambda: NamedEnv(["A", "A", "B"]), None, [0, 1, 2]),
        (lambda: ReplayingEnv(action_space=spaces.Discrete(3, start=-1)), None, [-1, 0, 1]),
    ],
)
def test_every_action_of_the_outermost_wrapper_is_played(make_env, names, base_actions):
    instances = []

    def make_recorded_env():
        instances.append(make_env())
        return instances[-1]

    with envs.make_envs(register_game(make_recorded_env), ProtocolConfig(), [0]) as env:
        env.reset()
        for action in range(len(env.spec.action_names)):
            env.send(np.array([action]))
            env.recv()
    assert instances[0].unwrapped.actions == base_actions
    assert env.spec.action_names == (
        names or tuple(f"ACTION_{i}" for i in range(len(base_actions)))
    )


@pytest.mark.parametrize(
    ("entry_point", "message"),
    [
        ("no_such_module:Env", "gymnasium.make raised ModuleNotFoundError"),
        (lambda size: None, "missing 1 required positional argument: 'size'"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), "must inherit from the gymnasium.Env"),
        (lambda: SHARED_ENV, "returns the same environment on every call"),
        (lambda: ReplayingEnv(action_space=spaces.MultiBinary(2)), "=MultiBinary(2) must be Disc"),
        (lambda: ReplayingEnv(spaces.Dict(goal=spaces.Space())), "observation_space['goal']"),
        (lambda: ReplayingEnv(reward=np.ones(2)), "reward has shape (2,)"),
        (lambda: ReplayingEnv(reward=float("nan")), "reward has the value nan"),
        (lambda: ReplayingEnv(reward=None), "reward must be numeric"),
        (lambda: make_env_with(reset=lambda: (0, {})), "unexpected keyword argument 'seed'"),
        (lambda: make_env_with(reset=lambda **_: 0), "reset must return (observation, info)"),
        (lambda: make_env_with(step=lambda _: (0, 0, False, {})), "step must return (observation"),
        (lambda: make_env_with(step=lambda _: 1 / 0), "step raised ZeroDivisionError"),
    ],
)
def test_preset_rejects_invalid_environment_with_the_cause(entry_point, message):
    game = register_game(entry_point)
    with pytest.raises(jt.InputError, match=f"{game}: .*{re.escape(message)}"):
        jt.preset(game=game)


@pytest.mark.skipif(importlib.util.find_spec("Box2D") is not None, reason="Box2D is installed.")
def test_missing_dependency_is_named_without_advice_to_register():
    with pytest.raises(jt.InputError, match="Box2D is not installed") as error:
        get_spec("gym:LunarLander-v3")
    assert "gymnasium.register" not in str(error.value)


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_spec_follows_a_new_registration_of_the_id():
    game = register_game(ReplayingEnv)
    assert len(get_spec(game).action_names) == 2
    gymnasium.register(game.removeprefix("gym:"), NamedEnv)
    assert get_spec(game).action_names == BASE_NAMES


def test_time_limit_counts_agent_steps_above_a_frame_skip():
    frame_skip = WrapperSpec("Skip", "gymnasium.wrappers:MaxAndSkipObservation", {"skip": 4})
    kwargs = {"space": spaces.Box(0, 1, (1,)), "observations": [np.zeros(1)]}
    game = register_game(ReplayingEnv, kwargs=kwargs, additional_wrappers=(frame_skip,))
    with envs.make_envs(game, ProtocolConfig(max_episode_steps=8), [0]) as env:
        episodes = envs.play_episodes(env, envs.make_random_policy(2, 0), 1, episodes=1)
    assert episodes == [envs.Episode(32.0, 8, truncated=True)]


@pytest.mark.parametrize(
    "entry_point", [lambda: gymnasium.make(RENDERING_ID), lambda **_: gymnasium.make(RENDERING_ID)]
)
def test_factory_without_render_mode_renders(entry_point):
    with envs.make_envs(register_game(entry_point), ProtocolConfig(), [0], render=True) as env:
        env.reset()
        assert env.render().tolist() == [[[7, 7, 7]]]


class RenderingEnv(ReplayingEnv):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def render(self):
        return np.full((1, 1, 3), 7, np.uint8) if self.render_mode == "rgb_array" else None


RENDERING_ID = register_game(RenderingEnv).removeprefix("gym:")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fast", "a2c"])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 1, (), np.float64),
        spaces.Box(0, 255, (2, 3, 2, 2), np.uint8),
        spaces.Box(0, 255, (2, 23, 30, 3), np.uint8),
        spaces.Box(0, 1, (23, 30), np.float32),
        spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 255, (3, 3, 3), np.uint8)),
    ],
    ids=str,
)
def test_space_trains_evaluates_and_grafts(space, name, tmp_path):
    game = register_space(space)
    config = support.make_tiny_config(name, game, {"steps": 160, "graft.states": 16})
    model = jt.train(config, tmp_path, progress=False).model
    assert jt.evaluate(model, episodes=2).scores == (5, 5)
    assert jt.graft(config, model, strategy="finetune")[1].exact
