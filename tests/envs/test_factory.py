import itertools

import ale_py
import envpool
import gymnasium
import numpy as np
import pytest
from ale_py import roms
from PIL import Image

from jaxtransfer import InputError, envs
from jaxtransfer.config import ProtocolConfig, games
from jaxtransfer.envs import SeedStream, envpool_env, make_env_seeds


def test_collect_states_matches_envpool_frame_stacks():
    """Includes time limits, where the timestep after the last one starts the next episode."""
    reference = envpool.make_gymnasium(
        "Breakout-v5",
        num_envs=2,
        seed=[5, 9],
        repeat_action_probability=0.25,
        noop_max=1,
        use_fire_reset=False,
        max_episode_steps=25,
    )
    reference.reset()
    policy = envs.make_random_policy(4, seed=0)
    expected = np.concatenate([reference.step(policy(range(2)))[0] for _ in range(60)])
    with envs.make_envs("Breakout", ProtocolConfig(max_episode_steps=25), [5, 9]) as env:
        states = envs.collect_states(
            env, envs.make_random_policy(4, seed=0), frame_stack=4, count=120
        )
    np.testing.assert_array_equal(states, expected)
    assert len(np.unique(states, axis=0)) > 40


@pytest.mark.parametrize("game", ["Pong", "CartPole", "gym:CartPole-v1"])
def test_timestep_after_time_limit_is_a_reset(game):
    with envs.make_envs(game, ProtocolConfig(max_episode_steps=2), [1]) as env:
        timesteps = [env.reset()]
        for _ in range(4):
            env.send(np.array([0]))
            timesteps.append(env.recv())
    assert [int(timestep.elapsed_steps[0]) for timestep in timesteps] == [0, 1, 2, 0, 1]
    assert [bool(timestep.last[0]) for timestep in timesteps] == [False, False, True, False, False]
    assert not any(timestep.terminated[0] for timestep in timesteps)
    assert timesteps[3].reward[0] == 0


def test_breakout_episode_loses_five_lives_and_terminates_once():
    with envs.make_envs("Breakout", ProtocolConfig(), [3]) as env:
        timesteps = [env.reset()]
        while len(timesteps) < 2 or not timesteps[-2].last[0]:
            env.send(np.array([1]))
            timesteps.append(env.recv())
    assert sum(timestep.life_lost[0] for timestep in timesteps) == 5
    assert [bool(timestep.terminated[0]) for timestep in timesteps] == [False] * (
        len(timesteps) - 2
    ) + [True, False]


def test_noop_policy_is_truncated_at_the_time_limit():
    with envs.make_envs("Breakout", ProtocolConfig(max_episode_steps=200), [1, 2]) as env:
        completed_episodes = envs.play_episodes(
            env, lambda states: np.zeros(len(states), int), 4, episodes=2
        )
    assert completed_episodes == [envs.Episode(0.0, 200, truncated=True)] * 2


@pytest.mark.parametrize("game", games.SMALL_TASKS)
def test_small_task_spec_matches_envpool(game):
    spec = envs.get_env_spec(game, ProtocolConfig())
    envpool_spec = envpool.make_spec(games.SMALL_TASKS[game][0])
    assert spec.frame_shape == envpool_spec.observation_spec().obs.shape
    assert len(spec.action_names) == envpool_spec.gymnasium_action_space.n
    with envs.make_envs(game, ProtocolConfig(), [1]) as env:
        [episode] = envs.play_episodes(env, envs.make_random_policy(2, seed=0), 1, episodes=1)
    if episode.truncated:
        assert episode.steps == envpool_spec.config.max_episode_steps
    assert episode.truncated == (game in ("Acrobot", "MountainCar"))


def test_mode_and_difficulty_change_the_frames():
    def collect_frames(**protocol):
        with envs.make_envs("Breakout", ProtocolConfig(**protocol), [1]) as env:
            return envs.collect_states(env, envs.make_random_policy(4, seed=0), 1, 300).tobytes()

    assert (
        len(
            {
                collect_frames(),
                collect_frames(),
                collect_frames(mode=12),
                collect_frames(difficulty=1),
            }
        )
        == 3
    )


@pytest.mark.parametrize("key", ["mode", "difficulty"])
def test_make_envs_rejects_unknown_mode_or_difficulty(key):
    with pytest.raises(InputError, match=f"Pong has no such {key}"):
        envs.make_envs("Pong", ProtocolConfig(**{key: 77}), [1, 2])


def test_send_rejects_out_of_range_action():
    with envs.make_envs("Freeway", ProtocolConfig(), [1]) as env, pytest.raises(IndexError):
        env.send(np.array([3]))


def test_env_seeds_are_distinct_across_runs_streams_and_resumes():
    cases = list(itertools.product(range(4), SeedStream, (0, 5000)))
    seeds = [seed for arguments in cases for seed in make_env_seeds(64, *arguments)]
    assert len(set(seeds)) == len(seeds)
    assert 0 <= min(seeds) <= max(seeds) < 2**31
    assert make_env_seeds(64, *cases[0]) == seeds[:64]


@pytest.mark.parametrize(
    ("game", "message"), [("gym:Nothing-v0", "gymnasium.register"), ("gym:Pendulum-v1", "Discrete")]
)
def test_get_env_spec_rejects_unsupported_gymnasium_environment(game, message):
    assert "Pendulum-v1" in gymnasium.registry
    with pytest.raises(InputError, match=message):
        envs.get_env_spec(game, ProtocolConfig())


def test_get_env_spec_rejects_time_limit_that_catch_ignores():
    with pytest.raises(InputError, match="max_episode_steps=8 must be at least 9"):
        envs.get_env_spec("Catch", ProtocolConfig(max_episode_steps=8))


def test_invalid_mode_lists_the_valid_ones():
    with pytest.raises(
        InputError, match="Choose from: 0, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44"
    ):
        envs.get_env_spec("Breakout", ProtocolConfig(mode=1))


def test_installed_screen_describes_the_observations():
    with envs.make_envs("AirRaid", ProtocolConfig(screen="any"), [1]) as env:
        frame = envs.collect_states(env, lambda _: np.array([0]), 1, 2)[-1, 0]
    ale = ale_py.ALEInterface()
    ale.loadROM(roms.get_rom_path("air_raid"))
    for _ in range(9):
        ale.act(0)
    screen = ale.getScreenGrayscale()

    def compute_error(rows):
        expected = Image.fromarray(rows).resize((84, 84), Image.Resampling.BOX)
        return np.abs(np.asarray(expected) - frame.astype(int)).mean()

    errors = {"whole": compute_error(screen), "cropped": compute_error(screen[:210])}
    assert [name for name in errors if errors[name] < 3] == [envpool_env.get_installed_screen()]


@pytest.mark.parametrize(
    ("installed", "requested", "message"),
    [
        ("cropped", "whole", "crops the 214 rows of Carnival to 210"),
        ("whole", "cropped", "shows all 214 rows of Carnival"),
    ],
)
def test_tall_game_runs_only_with_the_requested_screen(installed, requested, message, monkeypatch):
    monkeypatch.setattr(envpool_env, "get_installed_screen", lambda: installed)
    protocol = ProtocolConfig(screen=requested)
    with pytest.raises(InputError, match=message):
        envs.get_env_spec("Carnival", protocol)
    with pytest.raises(InputError, match=message):
        envs.make_envs("Carnival", protocol, [0])
    for game, screen in [("Carnival", installed), ("Carnival", "any"), ("Pong", requested)]:
        assert envs.get_env_spec(game, ProtocolConfig(screen=screen)).frame_shape == (84, 84)
