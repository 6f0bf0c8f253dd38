"""Trains several runs in one process. Runs of equal shapes are stacked, and stacks interleaved."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from concurrent import futures
from typing import Self

from jaxtransfer.config import games
from jaxtransfer.errors import Interrupted
from jaxtransfer.runtime import signals
from jaxtransfer.runtime.phase_progress import enable_phase_progress
from jaxtransfer.storage.run import Row
from jaxtransfer.training.builder import compile_stack
from jaxtransfer.training.environments import RunStart, open_env_groups
from jaxtransfer.training.loop import run_training_loop
from jaxtransfer.training.trainer import ActiveRun, Trainer

type RowsCallback = Callable[[Trainer, list[Row]], object]
type ErrorCallback = Callable[[Trainer, BaseException], object]

_RUN_ERRORS = (Exception, Interrupted)
"""These end one run. Any other, such as a second Ctrl-C, ends the session."""


def _raise_error(trainer: Trainer, error: BaseException) -> None:
    raise error


def train_runs(
    trainers: Sequence[Trainer], on_rows: RowsCallback, on_error: ErrorCallback = _raise_error
) -> None:
    """Trains to the end. On SIGINT or SIGTERM, saves each run and ends it with `Interrupted`."""
    with (
        signals.catch_stop_signals() as stop_event,
        TrainingSession(trainers, on_rows, on_error, stop_event.is_set) as session,
    ):
        while session.step():
            pass


class TrainingSession:
    """Runs that the caller advances one vector step at a time. It installs no signal handler.

    Entering the context locks their directories. Leaving it early saves nothing: the unfinished
    runs are marked as interrupted, and resume from their last checkpoints. With several hosts it
    takes one run, and every host must make the same calls in the same order.

    Args:
        trainers: The runs.
        on_rows: Called on the first host with all rows of a run's log, after each new row.
        on_error: Called with the error that has ended a run, after its status is recorded and its
            lock released. The other runs continue unless it raises, as it does by default.
        should_stop: Polled at every step of training and evaluation. Once it is true on any host,
            each run is saved and ends with `Interrupted`.
    """

    def __init__(
        self,
        trainers: Sequence[Trainer],
        on_rows: RowsCallback = lambda trainer, rows: None,
        on_error: ErrorCallback = _raise_error,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self._trainers = trainers
        self._on_rows = on_rows
        self._on_error = on_error
        self._should_stop = should_stop
        self._is_closing = False
        self._runs: list[ActiveRun] = []
        """Those that have neither ended nor begun their final evaluation."""
        self._stacks: collections.deque[Generator[None]] = collections.deque()
        self._evaluations: dict[futures.Future[None], ActiveRun] = {}
        self._thread_pool = futures.ThreadPoolExecutor(len(trainers) or 1)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            self._open_runs()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def step(self) -> bool:
        """Runs a vector step of each stack, with the logging, saves and evaluations that are due.

        Calls are asynchronous, so one stack's emulators step while the device serves another.

        Returns:
            False once every run has ended.
        """
        for _ in range(len(self._stacks)):
            stack = self._stacks.popleft()
            with contextlib.suppress(StopIteration):
                next(stack)
                self._stacks.append(stack)
        if self._evaluations:
            self._collect_evaluations(timeout=0 if self._stacks else None)
        return bool(self._stacks or self._evaluations)

    def _open_runs(self) -> None:
        groups: dict[Hashable, list[ActiveRun]] = collections.defaultdict(list)
        for trainer in self._trainers:
            on_rows = functools.partial(self._on_rows, trainer)
            try:
                run = ActiveRun(trainer, on_rows, lambda: self._is_closing or self._should_stop())
            except _RUN_ERRORS as error:
                self._on_error(trainer, error)
                continue
            self._runs.append(run)
            with self._isolate_errors([run]):
                groups[run.get_stack_key() if run.needs_training else None].append(run)
        self._stacks.extend(map(self._finish_trained_run, groups.pop(None, [])))
        for runs in groups.values():
            runs.sort(key=lambda run: run.trainer.config.game)  # So that they share emulator pools.
            stack_count = math.ceil(len(runs) / (_get_max_stack_size(runs) or len(runs)))
            for index in range(stack_count):
                self._stacks.append(self._train_stack(runs[index::stack_count]))

    def _finish_trained_run(self, run: ActiveRun) -> Generator[None]:
        self._finish_run(run)
        yield from ()

    def _train_stack(self, runs: Sequence[ActiveRun]) -> Generator[None]:
        """A run that has ended keeps its index in the stack, and its further steps are ignored."""
        with self._isolate_errors(runs):
            sharded_agent = compile_stack([run.trainer.blueprint for run in runs])
            state = None
            for index, run in enumerate(runs):
                with self._isolate_errors([run]):
                    state = sharded_agent.set_run_state(state, index, run.restore_state())
            training_runs = self._finish_runs_at_budget(dict(enumerate(runs)))
            if not (state and training_runs):
                return
            starts = [RunStart(run.trainer.config, run.steps) for run in runs]
            with open_env_groups(sharded_agent, starts) as env_groups:
                for loop_steps in run_training_loop(
                    sharded_agent, state, *env_groups, should_stop=self._should_stop
                ):
                    for index, run in training_runs.items():
                        try:
                            run.record_step(loop_steps[index])
                        except _RUN_ERRORS as error:
                            self._abort_run(run, error)
                    training_runs = self._finish_runs_at_budget(training_runs)
                    if not training_runs:
                        return
                    yield

    def _finish_runs_at_budget(self, runs: dict[int, ActiveRun]) -> dict[int, ActiveRun]:
        """Returns those of `runs` that continue to train."""
        for run in runs.values():
            if run.has_reached_budget and run in self._runs:
                self._finish_run(run)
        return {index: run for index, run in runs.items() if run in self._runs}

    def _finish_run(self, run: ActiveRun) -> None:
        """With several runs, the final evaluation gets a thread, so that it stalls no other."""
        self._runs.remove(run)
        if len(self._trainers) > 1:
            future = self._thread_pool.submit(_finish_silently, run)
            self._evaluations[future] = run
            return
        try:
            run.finish()
        except _RUN_ERRORS as error:
            self._report_error(run.trainer, error)

    def _collect_evaluations(self, timeout: float | None) -> None:
        finished, _ = futures.wait(self._evaluations, timeout, futures.FIRST_COMPLETED)
        for future in finished:
            run = self._evaluations.pop(future)
            if error := future.exception():
                self._report_error(run.trainer, error)

    @contextlib.contextmanager
    def _isolate_errors(self, runs: Sequence[ActiveRun]) -> Iterator[None]:
        """Ends those of `runs` that are active with the block's error, unless that is raised."""
        try:
            yield
        except _RUN_ERRORS as error:
            if self._is_closing:
                raise
            for run in runs:
                if run in self._runs:
                    self._abort_run(run, error)

    def _abort_run(self, run: ActiveRun, error: BaseException) -> None:
        self._runs.remove(run)
        try:
            run.abort(error)
        except _RUN_ERRORS as recorded_error:
            self._report_error(run.trainer, recorded_error)

    def _report_error(self, trainer: Trainer, error: BaseException) -> None:
        """An error that `on_error` raises ends the session, and is not charged to other runs."""
        try:
            self._on_error(trainer, error)
        except BaseException:
            self._is_closing = True
            raise

    def _close(self) -> None:
        self._is_closing = True
        while self._stacks:
            self._stacks.pop().close()
        while self._runs:
            with contextlib.suppress(Interrupted):
                self._runs.pop().abort(Interrupted("The session was closed."))
        self._thread_pool.shutdown()


def _finish_silently(run: ActiveRun) -> None:
    """The progress lines of concurrent evaluations would not say which run they belong to."""
    with enable_phase_progress(False):
        run.finish()


def _get_max_stack_size(runs: Sequence[ActiveRun]) -> int:
    """Returns the number of `runs` that may share a stack, or 0 for all."""
    config = runs[0].trainer.config
    if any(run.trainer.config.game.startswith(games.GYMNASIUM_PREFIX) for run in runs):
        return 1  # An error in a user's environment would end the whole stack.
    if config.hardware.stack_size:
        return config.hardware.stack_size
    spec = runs[0].trainer.compiled.agent.spec
    # On a CPU, one run's convolutions already fill a core.
    return int(spec.has_images and runs[0].trainer.blueprint.devices[0].platform == "cpu")
