import json
import sys
import tracemalloc
from fractions import Fraction

import av
import gymnasium
import numpy as np
import pytest
from PIL import Image, ImageSequence

import jaxtransfer as jt
from jaxtransfer import cli, envs
from jaxtransfer.envs.video_recorder import VideoRecorder
from jaxtransfer.models.model import init_model
from jaxtransfer.training.evaluation import open_video
from tests import support
from tests.support import EpisodeScript


def read_gif(path):
    with Image.open(path) as gif:
        frames = [
            (np.array(image.convert("RGB")), image.info["duration"])
            for image in ImageSequence.Iterator(gif)
        ]
    return np.array([frame for frame, _ in frames]), [delay for _, delay in frames]


def read_mp4(path):
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.array(frames), container.streams.video[0].average_rate


def write_video(path, frames, rate=15):
    with open_video(path, Fraction(rate)) as add_frame:
        for frame in frames:
            add_frame(frame)


def test_gif_preserves_pixels_and_frame_rate(tmp_path):
    rng = np.random.default_rng(0)
    palette = rng.integers(256, size=(128, 3), dtype=np.uint8)  # The size of Atari's palette.
    frames = np.repeat(palette[rng.integers(128, size=(1, 200, 30))], 15, axis=0)
    for index in range(2, 15):  # The second frame repeats the first.
        row = rng.integers(200)
        column = rng.integers(30)
        frames[index:, row : row + 9, column : column + 4] = palette[index]
    write_video(tmp_path / "a.gif", frames)
    decoded_frames, milliseconds = read_gif(tmp_path / "a.gif")
    np.testing.assert_array_equal(decoded_frames, frames.repeat(2, axis=1).repeat(2, axis=2))
    assert sum(milliseconds) == 1000


def test_mp4_preserves_frame_order_and_accepts_odd_dimensions(tmp_path):
    write_video(
        tmp_path / "a.mp4", [np.full((401, 33), 20 * index, np.uint8) for index in range(10)]
    )
    decoded_frames, rate = read_mp4(tmp_path / "a.mp4")
    assert (decoded_frames.shape, rate) == ((10, 402, 34, 3), 15)
    np.testing.assert_allclose(decoded_frames.mean(axis=(1, 2, 3)), 20 * np.arange(10), atol=3)


def test_gif_encoder_streams_frames_to_disk(tmp_path):
    rng = np.random.default_rng(0)
    tracemalloc.start()
    with open_video(tmp_path / "a.gif", Fraction(15)) as add_frame:
        for _ in range(100):
            add_frame(rng.integers(16, size=(400, 100), dtype=np.uint8))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        written_bytes = next(tmp_path.iterdir()).stat().st_size
    tracemalloc.stop()
    assert peak_bytes < written_bytes / 2


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_open_video_preserves_existing_file_on_error(tmp_path, name):
    def generate_frames():
        yield np.zeros((8, 8), np.uint8)
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_video(tmp_path / name, generate_frames())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_recorder_captures_only_the_first_episode_of_the_first_environment():
    env = support.ScriptedEnv([[EpisodeScript((1, 2, 4))], [EpisodeScript((50,) * 9)]])
    images = []
    env.render = lambda: np.array([[len(images)]])
    recorder = VideoRecorder(env, lambda image: images.append(image.item()))
    completed_episodes = envs.play_episodes(
        recorder, envs.make_random_policy(2, 0), frame_stack=1, episodes=4
    )
    assert (len(completed_episodes), images, recorder.score) == (4, [0, 1, 2, 3], 7)


def test_evaluate_command_records_pong_in_color_with_unchanged_scores(pong_run, tmp_path, capsys):
    file = tmp_path / "new directory" / "Pong.GIF"
    command = ["evaluate", str(pong_run.path), "--episodes", "2", "--video", str(file), "--json"]
    assert cli.run(command) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["scores"] == list(jt.evaluate(pong_run, episodes=2).scores)
    assert (result["video"], result["video_score"] in result["scores"]) == (str(file), True)
    frames, milliseconds = read_gif(file)
    assert frames.shape == (61, 420, 320, 3)
    assert sum(milliseconds[:60]) == 4000
    assert frames[-1, 200, 100].tolist() == [144, 72, 17]  # Pong's background color.


class NonRenderingEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}


class RenderingEnv(NonRenderingEnv):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def render(self):
        return np.full((400, 2, 3), (255, 200, 0), np.uint8)


gymnasium.register("NonRenderingEnv-v0", NonRenderingEnv)
gymnasium.register("RenderingEnv-v0", RenderingEnv)


def make_untrained_model(game):
    return init_model(support.make_tiny_config("dqn", game, {"env.max_episode_steps": 9}))


@pytest.mark.parametrize(
    ("game", "size"),
    [("MountainCar", (400, 600)), ("Catch", (400, 200)), ("gym:RenderingEnv-v0", (400, 2))],
)
def test_evaluate_records_other_games_and_embeds_the_video_in_html(game, size, tmp_path):
    result = jt.evaluate(make_untrained_model(game), episodes=2, video=tmp_path / "<b>.mp4")
    frames, _ = read_mp4(result.video)
    assert frames.shape == (10, *size, 3)
    assert np.ptp(frames[0]) > 200
    assert "<video" in result._repr_html_()
    assert "<b>" not in result._repr_html_()


def test_evaluate_does_not_overwrite_a_different_file(pong_run, tmp_path):
    path = tmp_path / "pong.gif"
    for _ in range(2):  # The same command writes the same video.
        jt.evaluate(pong_run, episodes=1, video=path)
    path.write_text("my notes")
    with pytest.raises(jt.InputError, match=r"pong\.gif exists with other content"):
        jt.evaluate(pong_run, episodes=1, video=path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["my notes"]


def test_evaluate_rejects_video_of_environment_without_images(tmp_path):
    with pytest.raises(jt.InputError, match="are not images"):
        jt.evaluate(make_untrained_model("gym:NonRenderingEnv-v0"), video=tmp_path / "a.gif")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.avi", ".gif or .mp4"), ("d.gif", "is a directory"), ("a.mp4", r"\.\[video\]")],
)
def test_evaluate_rejects_invalid_video_path_before_loading_the_model(
    name, message, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "av", None)
    (tmp_path / "d.gif").mkdir()
    with pytest.raises(jt.InputError, match=message):
        jt.evaluate("no such model", video=tmp_path / name)
