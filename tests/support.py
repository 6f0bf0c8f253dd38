"""A scripted environment whose frames identify their origin, and small configs and models."""

import itertools
from typing import NamedTuple

import jax
import numpy as np

import jaxtransfer as jt
from jaxtransfer.agents import DEVICE_AXIS, make_agent
from jaxtransfer.config import games
from jaxtransfer.envs import EnvSpec, TimeStep, VectorEnv
from jaxtransfer.models.metadata import ModelMetadata
from jaxtransfer.models.model import Model
from jaxtransfer.networks import Network

TINY_TORSO = [[{"kind": "conv", "units": 4, "kernel": 12, "stride": 12}]]


def make_tiny_config(preset, game="CartPole", changes=None):
    """Returns the config of `preset`, scaled down to train in seconds."""
    config = jt.preset(preset, game=game)
    overrides = {
        "steps": 400,
        "devices": 1,
        "env.num_envs": 4,
        "eval.episodes": 0,
        "log.diagnostics": False,
        "log.every_steps": 100,
        "network.head.hidden": 16,
    }
    if config.replay:
        overrides |= {
            "replay.capacity": 2000,
            "replay.warmup_steps": 100,
            "replay.ratio": 2,
            "agent.batch_size": 8,
            "agent.target_period_steps": 50,
        }
    if preset == "dqn" and not games.is_atari(config.game):
        overrides |= {"replay.n_step": 1, "agent.decay_to": 0.02}  # As on a user's own task.
    if games.is_atari(config.game):
        overrides |= {
            "network.columns": TINY_TORSO,
            "network.join": [],
            "env.max_episode_steps": 60,
        }
    return config.replace(overrides | (changes or {}))


class EpisodeScript(NamedTuple):
    """One episode: each step's reward, whether it terminates, and the steps that lose a life."""

    rewards: tuple
    terminated: bool = True
    lives_lost: tuple = ()


class ScriptedEnv(VectorEnv):
    """Each environment cycles through its scripts. A frame is `[[environment, episode, step]]`."""

    spec = EnvSpec((1, 3), "float32", ("NOOP", "FIRE"), 1000)

    def __init__(self, scripts):
        self.scripts = scripts
        self.num_envs = len(scripts)

    def _generate_timesteps(self, env):
        for episode, script in enumerate(itertools.cycle(self.scripts[env])):
            yield [[env, episode, 0]], 0, 0, False, False, False
            for step, reward in enumerate(script.rewards, 1):
                last = step == len(script.rewards)
                terminated = last and script.terminated
                life_lost = step in script.lives_lost
                yield [[env, episode, step]], reward, step, last, terminated, life_lost

    def reset(self):
        self._generators = [self._generate_timesteps(env) for env in range(self.num_envs)]
        self.send(None)
        return self.recv()

    def send(self, actions, env_ids=None):
        self._env_ids = range(self.num_envs) if env_ids is None else env_ids

    def recv(self):
        fields = zip(*(next(self._generators[env]) for env in self._env_ids), strict=True)
        dtypes = (np.float32, np.float32, np.int32, bool, bool, bool)
        return TimeStep(*map(np.array, fields, dtypes))

    def close(self):
        pass


def sample_scripts(rng, num_envs, max_length=6):
    """Returns seven random episodes for each environment."""

    def sample_script():
        length = int(rng.integers(1, max_length + 1))
        return EpisodeScript(tuple(rng.integers(-3, 4, length).tolist()), bool(rng.integers(2)))

    return [[sample_script() for _ in range(7)] for _ in range(num_envs)]


def make_agent_and_network(config, spec=ScriptedEnv.spec, **components):
    """Builds the agent of `config` for any `spec`. `components` are passed to `make_agent`."""
    state_shape = (config.env.frame_stack, *spec.frame_shape)
    state_spec = jax.ShapeDtypeStruct(state_shape, spec.frame_dtype)
    network = Network(config.network, state_spec, len(spec.action_names))
    return make_agent(config, spec, network, **components), network


def jit_on_one_device(function):
    """Compiles a per-device function under a mapped axis of size 1."""
    mapped = jax.vmap(function, in_axes=None, axis_name=DEVICE_AXIS, axis_size=1)
    return jax.jit(lambda *args: jax.tree.map(lambda x: x[0], mapped(*args)))


def perturb_params(params, seed):
    """Adds noise to `params`, so that no bias is 0 and no scale is 1."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.float32(rng.normal(x, 0.1)), params)


def sample_params(network, seed):
    """Samples He-scaled kernels and noisy biases and scales, without compiling `network.init`."""
    rng = np.random.default_rng(seed)

    def sample_leaf(path, leaf):
        mean = 1 if path[-1].key == "norm_scale" else 0
        stddev = (2 * leaf.shape[-1] / leaf.size) ** 0.5 if leaf.ndim > 1 else 0.2
        return np.float32(rng.normal(mean, stddev, leaf.shape))

    return jax.tree.map_with_path(sample_leaf, network.param_shapes)


def make_random_model(config, seed=0, name="source"):
    """Returns a model with random parameters, whose metadata marks it as trained."""
    metadata = ModelMetadata.from_config(config).model_copy(update={"steps": 1})
    return Model(metadata, sample_params(metadata.build_network(), seed), name)


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
