import numpy as np
import pytest

from jaxtransfer.envs import Episode, collect_states, make_random_policy, play_episodes
from tests.support import EpisodeScript, ScriptedEnv

SHORT_EPISODE = EpisodeScript((0,) * 9 + (1,))
LONG_EPISODE = EpisodeScript((0,) * 999 + (100,))


def play_scripts(scripts, **limits):
    return play_episodes(ScriptedEnv(scripts), lambda states: np.zeros(len(states)), 4, **limits)


def test_play_episodes_is_not_biased_toward_short_episodes():
    completed_episodes = play_scripts([[SHORT_EPISODE], [LONG_EPISODE]], episodes=10)
    assert len(completed_episodes) == 10
    assert np.mean([episode.score for episode in completed_episodes]) == 50.5


@pytest.mark.parametrize("episodes", [1, 7, 8, 9, 17])
def test_play_episodes_returns_the_exact_count_on_eight_environments(episodes):
    assert (
        play_scripts([[SHORT_EPISODE]] * 8, episodes=episodes) == [Episode(1, 10, False)] * episodes
    )


def test_episode_score_sums_raw_rewards_over_lives():
    script = EpisodeScript((100, 200, -50), lives_lost=(1, 2, 3))
    assert play_scripts([[script]], episodes=1) == [Episode(250, 3, False)]


def test_truncated_episodes_have_separate_scores():
    assert (
        play_scripts([[EpisodeScript((4, 6), terminated=False)]], episodes=2)
        == [Episode(10, 2, True)] * 2
    )


def test_min_steps_completes_started_episodes():
    completed_episodes = play_scripts([[SHORT_EPISODE], [LONG_EPISODE]], min_steps=50)
    assert [episode.steps for episode in completed_episodes] == [10, 10, 10, 1000]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 1, 2], [1, 2, 3], [2, 3, 4], [1, 1, 1]]),
        ({"stack_padding": "zeros"}, [[0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 1]]),
        ({"stack_per_life": True}, [[1, 1, 2], [3, 3, 3], [3, 3, 4], [1, 1, 1]]),
    ],
)
def test_frame_stack_follows_the_padding_and_life_options(options, expected):
    class OneBasedEnv(ScriptedEnv):
        spec = ScriptedEnv.spec._replace(**options)

        def recv(self):
            timestep = super().recv()
            return timestep._replace(frame=timestep.frame + 1)

    env = OneBasedEnv([[EpisodeScript((0, 0, 0), lives_lost=(2,))]])
    states = collect_states(env, make_random_policy(2, 0), frame_stack=3, count=4)
    assert states[:, :, 0, 2].tolist() == expected
