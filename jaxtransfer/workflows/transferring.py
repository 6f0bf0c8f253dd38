"""Selects sources, grafts them, and compares the result with training from scratch."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxtransfer.config import Config, games
from jaxtransfer.config.transfer import AUTO, GraftConfig, TuningConfig
from jaxtransfer.config.user_code import UserCodeError, map_keywords
from jaxtransfer.errors import check_range
from jaxtransfer.executors.base import Executor
from jaxtransfer.executors.local import LocalExecutor
from jaxtransfer.experiments.arms import DECISION, DISTANCES
from jaxtransfer.experiments.code_transport import serialize_worker_code
from jaxtransfer.experiments.request import ExperimentRequest, get_request_name
from jaxtransfer.experiments.row_forwarding import RowCallback, resolve_callback
from jaxtransfer.experiments.runner import (
    WHOLE_EXPERIMENT,
    ExperimentRunner,
    describe_workers,
    list_unfinished_runs,
)
from jaxtransfer.initialization.state_sampling import TargetStates
from jaxtransfer.models.loading import Source, list_sources
from jaxtransfer.models.torsos import with_torso
from jaxtransfer.networks import Torso
from jaxtransfer.runtime.accelerators import Accelerators, check_platform
from jaxtransfer.runtime.process_setup import configure_process
from jaxtransfer.selection import parse_alpha
from jaxtransfer.selection.alpha import DEFAULT_ALPHA
from jaxtransfer.storage import files
from jaxtransfer.storage.locations import list_zoo_games
from jaxtransfer.storage.specs import ExperimentSpec, Layout, Variant
from jaxtransfer.training.configuration import as_config, preset
from jaxtransfer.training.progress import ProgressDisplay, open_display
from jaxtransfer.training.resources import check_memory
from jaxtransfer.workflows.grafting import apply_options
from jaxtransfer.workflows.transfer_result import TransferResult, summarize_transfer

MAX_SEEDS = 1_000
DEMO_STEPS = 30_000


def transfer(
    game: str | Config,
    sources: Source | Iterable[Source],
    out: files.PathLike,
    *,
    alpha: float | str | None = None,
    seeds: int = 3,
    target_states: TargetStates | None = None,
    optimizer: Any = None,
    loss_fn: Callable[..., Any] | str | None = None,
    torso: Torso | str | None = None,
    progress: bool = True,
    callback: RowCallback | str | None = None,
    **options: Any,
) -> TransferResult:
    """Trains from the best sources and from scratch, with the same settings and budget.

    Without `alpha` or any option, the strategy is `auto`, which may select scratch.

    Repeating the call resumes unfinished runs and adds new seeds. Another budget gives the
    result that it would give in a new directory.

    Args:
        game: The target, or a config that also gives the budget and the first seed.
        sources: Models, model files, runs, directories of those, `zoo:GAME` or `zoo`.
        out: The directory for the runs and the report.
        alpha: The weight of the feature distance, if the distances select the source.
        seeds: The number of runs in each arm. A verdict requires three.
        target_states: The origin of the target's states, as in `measure`.
        optimizer: As in `train`, for both arms.
        loss_fn: As in `train`, for both arms.
        torso: The Flax module of sources that have a custom torso.
        progress: Show progress on standard error.
        callback: Called in this process with each row of metrics, which also has the keys `run`,
            `game`, `strategy` and `seed`.
        **options: How weights are transferred and trained, as in `graft`, such as `strategy="mix"`.

    Returns:
        The selected sources, the runs of both arms, and their comparison.
    """
    on_row = resolve_callback(callback)
    config = as_config(game).replace(map_keywords(optimizer=optimizer, loss_fn=loss_fn))
    request = make_transfer_request(
        config,
        sources,
        alpha=alpha,
        seeds=seeds,
        target_states=target_states,
        torso=torso,
        **options,
    )
    with open_display(progress) as display:
        return PlannedTransfer(request, out, display).run(on_row)


def demo(out: files.PathLike = "runs/demo", steps: int = DEMO_STEPS) -> TransferResult:
    """Transfers from the zoo to Gopher at another difficulty, with one seed: an illustration."""
    with open_display() as display:
        return PlannedTransfer(make_demo_request(steps), out, display).run()


def make_demo_request(steps: int | str) -> ExperimentRequest:
    """`zoo` would exclude the target's own game, so each of its models is named."""
    changes = {"env.difficulty": 1, "eval.episodes": 4, "probe.states": 500, "probe.steps": 500}
    config = preset("fast", changes, game="Gopher", steps=steps)
    return make_transfer_request(config, [f"zoo:{game}" for game in list_zoo_games()], seeds=1)


def make_transfer_request(
    game: str | Config,
    sources: Source | Iterable[Source],
    *,
    alpha: float | str | None = None,
    seeds: int = 3,
    target_states: TargetStates | None = None,
    torso: Torso | str | None = None,
    **options: Any,
) -> ExperimentRequest:
    """Returns the arguments of `transfer` as an experiment with one target and one strategy."""
    check_range("seeds", seeds, 1, MAX_SEEDS)
    listed_sources = list_sources(sources)
    config = with_torso(apply_options(as_config(game), options), torso, listed_sources)
    check_range("seed + seeds", config.seed + seeds, 1, 2**31)
    has_options = (
        config.is_explicit("graft")
        or config.is_explicit("tuning")
        or (config.graft, config.tuning) != (GraftConfig(), TuningConfig())
        or config.probe.feature_distance
        or config.probe.action_distance
    )
    uses_auto = alpha is None and not has_options
    named_sources = {get_request_name(source): source for source in listed_sources}
    # As in a study, the sources are selected with seed 0, whatever the seeds of the runs.
    shared_config = config.derive({"seed": 0}).without_explicit_keys(["seed"])
    spec = ExperimentSpec(
        variants=(Variant(config=shared_config),),
        seeds=tuple(range(config.seed, config.seed + seeds)),
        sources=tuple(sorted(named_sources)),
        alphas=(parse_alpha(DEFAULT_ALPHA if alpha is None else alpha),),
        strategies=(AUTO if uses_auto else config.graft.strategy,),
    )
    return ExperimentRequest(spec, Layout.TRANSFER, named_sources, target_states=target_states)


class PlannedTransfer:
    """A transfer whose sources are selected and whose runs are checked. Only `run` writes."""

    def __init__(
        self, request: ExperimentRequest, out: files.PathLike, display: ProgressDisplay
    ) -> None:
        configure_process()
        check_platform()
        self._directory = files.as_path(out)
        self._runner = ExperimentRunner(request, self._directory, display, plans_in_process=True)
        self._runner.check_unlocked()
        self._plan = self._runner.make_plan()
        manifest = self._plan.manifest
        game = request.spec.variants[0].config.game
        runs = (*manifest.jobs, *manifest.shared)
        self.arm = next(run.arm for run in runs if run.arm.baseline)
        self.distances = DISTANCES.validate_python(manifest.distances[game])
        self.ranking = self.distances.rank(request.spec.alphas[0])
        self.decision = None
        if self.arm.strategy == AUTO:
            self.decision = DECISION.validate_python(manifest.decisions[game])

    def describe_plan(self) -> dict[str, Any]:
        """Returns the selected sources, the config, and the estimated memory and disk space."""
        config = self.arm.config
        assert config
        resources = self._plan.resources[self.arm.key]
        run_count = len(self._plan.target_runs)
        return {
            "game": config.game,
            "preset": config.preset,
            "steps": config.steps,
            **resources._asdict(),
            "disk_bytes": resources.disk_bytes * run_count,
            "config": config.to_dict(),
            "source": next(iter(self.arm.sources), None),
            "sources": self.arm.sources,
            "strategy": self.arm.strategy,
            **({"reason": self.decision.reason} if self.decision else {}),
            "runs": run_count,
            **describe_workers(self._plan, self._plan.target_runs, self._make_executor(), None),
        }

    def run(self, callback: RowCallback | None = None) -> TransferResult:
        for run in list_unfinished_runs(self._plan, self._directory, WHOLE_EXPERIMENT):
            check_memory(self._plan.resources[run.arm.key])
        executor = self._make_executor()
        plan = self._plan
        if isinstance(executor, LocalExecutor):
            try:
                plan = plan._replace(worker_code=serialize_worker_code(self._runner.request))
            except UserCodeError:  # It cannot be pickled.
                executor = self._runner.make_in_process_executor()
        plan, _ = self._runner.run_plan(plan, executor, callback=callback)
        torso = self._runner.request.torso
        return summarize_transfer(
            self._directory, plan, self.distances, self.ranking, self.decision, torso
        )

    def _make_executor(self) -> Executor:
        """On a CPU, a process per core is the fastest. This process has opened any accelerator."""
        config = self.arm.config
        assert config
        needs_this_process = (
            config.game.startswith(games.GYMNASIUM_PREFIX)
            or config.devices > 1
            or jax.default_backend() != "cpu"
        )
        local = LocalExecutor(Accelerators("cpu"))
        memory_bytes = [
            self._plan.resources[run.arm.key].memory_bytes for run in self._plan.target_runs
        ]
        if needs_this_process or local.get_capacity(None, memory_bytes).worker_count == 1:
            return self._runner.make_in_process_executor()
        return local
