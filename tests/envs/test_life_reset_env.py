import ale_py
import numpy as np
import pytest
from ale_py import roms

from jaxtransfer import envs
from jaxtransfer.config import ProtocolConfig

PROTOCOL = ProtocolConfig(sticky_actions=0, fire_on_reset=True, life_reset=True)


def play_reference_episode(rom, actions):
    """Plays the wrappers' rules on ale-py, and returns each step's reward and life loss."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 0)
    ale.loadROM(roms.get_rom_path(rom))
    ale.reset_game()
    action_set = ale.getMinimalActionSet()
    start_actions = [1, 2] if ale_py.Action.FIRE in action_set else []

    def play_actions(indices):
        return sum(ale.act(action_set[index]) for index in indices for _ in range(4))

    ale.act(ale_py.Action.NOOP)  # EnvPool plays at least one.
    play_actions(start_actions)
    steps = []
    for action in actions:
        lives = ale.lives()
        reward = play_actions([action])
        life_lost = ale.lives() < lives
        if life_lost and ale.lives():
            reward += play_actions([0, *start_actions])
        steps.append((reward, life_lost))
        if ale.game_over():
            return steps
    raise AssertionError("The episode must end.")


@pytest.mark.parametrize(("game", "rom"), [("Breakout", "breakout"), ("Asterix", "asterix")])
def test_episodes_match_reference_on_ale(game, rom):
    actions = np.random.default_rng(0).choice([0, 2, 3], (1500, 2))  # Never FIRE in Breakout.
    expected = [play_reference_episode(rom, column) for column in actions.T]
    rows = iter(actions)
    with envs.make_envs(game, PROTOCOL, [1, 2]) as env:
        count = 2 * (max(map(len, expected)) + 2)
        _, timesteps = envs.record_trajectory(env, lambda _: next(rows), 1, count)
    for index, steps in enumerate(expected):
        timestep = envs.TimeStep(*(field[:, index] for field in timesteps))
        length = len(steps)
        assert list(zip(timestep.reward, timestep.life_lost, strict=True))[:length] == steps
        assert timestep.terminated.argmax() == length - 1
        assert timestep.elapsed_steps[: length + 2].tolist() == [*range(1, length + 1), 0, 1]


def test_start_actions_do_not_shorten_the_time_limit():
    protocol = PROTOCOL.model_copy(update={"max_episode_steps": 1})
    with envs.make_envs("Pong", protocol, [1, 2]) as env:
        episodes = envs.play_episodes(env, envs.make_random_policy(6, 0), 4, episodes=3)
    assert episodes == [envs.Episode(0.0, 1, truncated=True)] * 3
