"""Real environments of other packages, registered and wrapped as their documentation shows."""

import gymnasium
import pytest
from gymnasium import wrappers
from PIL import Image

import jaxtransfer as jt
from jaxtransfer import envs
from jaxtransfer.config import ProtocolConfig
from tests import support
from tests.envs.factories import register_game


def register_minatar():
    pytest.importorskip("minatar")
    kwargs = {"game": "breakout", "use_minimal_action_set": True}
    return register_game("minatar.gym:BaseEnv", kwargs=kwargs)


def register_minigrid(wrapper_name="ImgObsWrapper"):
    wrapper = getattr(pytest.importorskip("minigrid.wrappers"), wrapper_name)
    return register_game(lambda: wrapper(gymnasium.make("MiniGrid-Empty-5x5-v0")))


def register_atari():
    pytest.importorskip("cv2")
    gymnasium.register_envs(pytest.importorskip("ale_py"))

    def make_env(**options):
        env = gymnasium.make("ALE/Breakout-v5", frameskip=1, **options)
        return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4)

    return register_game(make_env)


CASES = [
    (register_minatar, (1, 10, 10, 4), 3),
    (register_minigrid, (4, 7, 7, 3), 7),
    (register_atari, (1, 84, 84, 4), 4),
]


@pytest.mark.parametrize(("register", "state_shape", "action_count"), CASES)
def test_spec_covers_the_observation_and_the_actions(register, state_shape, action_count):
    spec = envs.get_env_spec(register(), ProtocolConfig())
    assert (spec.frame_shape, len(spec.action_names)) == (state_shape[1:], action_count)


def test_minigrid_without_a_wrapper_is_rejected_for_its_mission():
    pytest.importorskip("minigrid")
    with pytest.raises(jt.InputError, match=r"observation_space\['mission'\] is a MissionSpace"):
        jt.preset(game="gym:MiniGrid-Empty-5x5-v0")


@pytest.mark.slow
@pytest.mark.parametrize(("register", "state_shape", "action_count"), CASES)
def test_environment_trains_records_and_transfers(register, state_shape, action_count, tmp_path):
    changes = {"steps": 200, "env.max_episode_steps": 20, "probe.states": 32, "eval.episodes": 1}
    config = support.make_tiny_config("fast", register(), changes)
    model = jt.train(config, tmp_path / "source", progress=False).model
    assert (model.card.state_spec.shape, len(model.action_names)) == (state_shape, action_count)

    video = jt.evaluate(model, episodes=1, video=tmp_path / "episode.gif").video
    with Image.open(video) as image:
        assert image.n_frames > 1
        assert len(image.convert("RGB").getcolors(2**24)) > 2
    result = jt.transfer(config, model, tmp_path / "transfer", seeds=1, strategy="finetune")
    assert result.comparison.seeds == 1
