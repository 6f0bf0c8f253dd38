"""Evaluates a model on dedicated environments, and optionally records a video."""

import base64
import contextlib
import dataclasses
import filecmp
import math
import statistics
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from jaxtransfer import envs, formatting
from jaxtransfer.config import ProtocolConfig
from jaxtransfer.envs import video_encoders, video_recorder
from jaxtransfer.errors import InputError
from jaxtransfer.models.model import Model
from jaxtransfer.runtime.phase_progress import PhaseProgress
from jaxtransfer.storage import files

_MAX_ENVS = 32
_MIN_STEPS_PER_ENV = 15_000  # An environment exceeds its quota of steps by up to one episode.
_MAX_EMBEDDED_BYTES = 20_000_000  # A notebook stores a copy of each video that it displays.


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    """The episodes of one evaluation."""

    game: str
    scores: tuple[float, ...]
    """The raw, undiscounted return of each episode."""
    truncated: int
    """The number of episodes that reached the time limit."""
    steps: int
    """The agent steps of all episodes."""
    video: Path | None = None
    """The recording of one episode, which is selected before the evaluation."""
    video_score: float | None = None

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    def summary(self) -> dict[str, Any]:
        summary = {
            "game": self.game,
            "scores": list(self.scores),
            "truncated": self.truncated,
            "mean": self.mean,
        }
        if self.video:
            summary |= {"video": str(self.video), "video_score": self.video_score}
        return summary

    def _repr_html_(self) -> str:
        fields: dict[str, Any] = {
            "episodes": len(self.scores),
            "mean": self.mean,
            "lowest": min(self.scores),
            "highest": max(self.scores),
        }
        fields |= self.summary()
        del fields["game"], fields["scores"]
        video_html = _render_video(self.video) if self.video else ""
        return formatting.render_block(
            f"Scores on {self.game}", formatting.render_fields(fields), video_html
        )


def _render_video(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > _MAX_EMBEDDED_BYTES:
        return ""
    content = base64.b64encode(path.read_bytes()).decode()
    if path.suffix.lower() == ".gif":
        return f'<img alt="One evaluation episode" src="data:image/gif;base64,{content}">'
    return f'<video controls loop src="data:video/mp4;base64,{content}"></video>'


@contextlib.contextmanager
def open_video(path: Path, frame_rate: Fraction) -> Iterator[video_encoders.AddFrame]:
    """Yields a function that adds a frame to the video at `path`.

    The file is created only if the block succeeds. An existing file is never changed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(path.name + files.PARTIAL)
    try:
        with (
            partial_path.open("wb") as file,
            video_encoders.open_encoder(file, path.suffix.lower(), frame_rate) as add_frame,
        ):
            yield add_frame
        if path.exists() and not filecmp.cmp(partial_path, path, shallow=False):
            raise InputError(
                f"video={path} exists with other content. Remove it, or name another file."
            )
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def evaluate_model(
    model: Model,
    on_step: Callable[[], object] = lambda: None,
    *,
    epsilon: float,
    seed: int,
    episodes: int = 0,
    min_steps: int = 0,
    idle_timeout_steps: float = math.inf,
    video: Path | None = None,
    game: str | None = None,
    protocol: ProtocolConfig | None = None,
) -> EvaluationResult:
    """Runs complete episodes of an epsilon-greedy policy.

    Args:
        model: The model to evaluate.
        on_step: Called before each vector step. It may raise to abort the evaluation.
        epsilon: The probability of a random action.
        seed: Seeds the environments and the policy, together with the model's step count.
        episodes: The number of episodes.
        min_steps: The minimum number of agent steps, as an alternative to `episodes`.
        idle_timeout_steps: Truncates an episode after this many steps without a reward.
        video: A local .gif or .mp4 path for the first episode of the first environment.
        game: Replaces the model's game. Actions are matched by name.
        protocol: Replaces the model's protocol.

    Returns:
        The scores, in the order in which the episodes ended.
    """
    game = game or model.game
    protocol = protocol or model.card.protocol
    env_count = min(episodes or max(min_steps // _MIN_STEPS_PER_ENV, 1), _MAX_ENVS)
    *env_seeds, policy_seed = envs.make_env_seeds(
        env_count + 1, seed, envs.SeedStream.EVALUATION, model.card.steps
    )
    unit = "episodes" if episodes else "steps"
    progress = PhaseProgress(f"Evaluating on {game}", episodes or min_steps, unit)

    def update_progress(episode_count: int, step_count: int) -> None:
        on_step()
        progress.update(episode_count if episodes else step_count)

    with contextlib.ExitStack() as stack:
        env = stack.enter_context(envs.make_envs(game, protocol, env_seeds, render=bool(video)))
        policy = model.make_policy(epsilon, policy_seed, env.spec.action_names)
        recorder = None
        if video:
            frame_rate = video_recorder.get_frame_rate(game, protocol)
            add_frame = stack.enter_context(open_video(video, frame_rate))
            recorder = video_recorder.VideoRecorder(env, add_frame)
        completed_episodes = envs.play_episodes(
            recorder or env,
            policy,
            protocol.frame_stack,
            episodes,
            min_steps,
            idle_timeout_steps=idle_timeout_steps,
            on_step=update_progress,
        )
    return EvaluationResult(
        game=game,
        scores=tuple(episode.score for episode in completed_episodes),
        truncated=sum(episode.truncated for episode in completed_episodes),
        steps=sum(episode.steps for episode in completed_episodes),
        video=video,
        video_score=recorder.score if recorder else None,
    )
