"""Displays progress: live bars on a terminal or in a notebook, and lines in a log file."""

import abc
import contextlib
import html
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from jaxtransfer.formatting import render_block
from jaxtransfer.runtime.phase_progress import enable_phase_progress, format_duration
from jaxtransfer.storage.run import Row

_LINE_PERIOD_SECONDS = 20
_REDRAW_PERIOD_SECONDS = 0.25
_RECENT_EPISODES = 16


def compute_recent_score(rows: Sequence[Row]) -> float | None:
    """Returns the mean score over the last rows that together hold at least 16 episodes."""
    score_sum = 0.0
    episode_count = 0
    for index in reversed(range(len(rows))):
        row_episodes = rows[index]["episodes"] - (rows[index - 1]["episodes"] if index else 0)
        score_sum += row_episodes * (rows[index]["score"] or 0)
        episode_count += row_episodes
        if episode_count >= _RECENT_EPISODES:
            break
    return score_sum / episode_count if episode_count else None


def format_progress(budget_steps: int, rows: Sequence[Row]) -> str:
    """Returns one line with the steps, recent score, loss, rate and remaining time."""
    if not rows:
        return "starting"
    row = rows[-1]
    parts = [f"{row['steps']:,} steps"]
    score = compute_recent_score(rows)
    if score is not None:
        parts.append(f"score {score:,.1f}")
    if row["loss"] is not None:
        parts.append(f"loss {row['loss']:.3g}")
    rate = row["steps_per_second"]
    if rate:
        parts.append(f"{rate:,.0f}/s")
    if rate and row["steps"] < budget_steps:
        parts.append(f"{format_duration((budget_steps - row['steps']) / rate)} left")
    return "  ".join(parts)


class ProgressDisplay(abc.ABC):
    """Shows one bar for each label."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def update(self, label: str, budget_steps: int, rows: Sequence[Row], phase: str = "") -> None:
        """Shows the last of a run's `rows`, and the name of its `phase` if it is not training."""
        text = f"{format_progress(budget_steps, rows)}  {phase}".rstrip()
        self.draw_bar(label, rows[-1]["steps"] if rows else 0, budget_steps, text)

    def print_line(self, text: str) -> None:
        self._console.out(text, highlight=False)

    @abc.abstractmethod
    def remove_bar(self, label: str) -> None: ...

    @abc.abstractmethod
    def draw_bar(self, label: str, steps: int, budget_steps: int, text: str) -> None: ...


@contextlib.contextmanager
def open_display(enabled: bool = True) -> Iterator[ProgressDisplay]:
    """Yields the display for standard error. If not `enabled`, all progress is silent."""
    console = Console(stderr=True, quiet=not enabled)
    with contextlib.ExitStack() as stack:
        stack.enter_context(enable_phase_progress(enabled))
        if enabled and console.is_jupyter:
            notebook = _NotebookDisplay(console)
            stack.callback(notebook.redraw)
            yield notebook
        elif enabled and console.is_terminal:
            terminal = _TerminalDisplay(console)
            stack.enter_context(terminal.bars)
            yield terminal
        else:
            yield _LineDisplay(console)


class _NotebookDisplay(ProgressDisplay):
    """Redraws plain HTML, which unlike a widget needs no extension and is saved in the file."""

    def __init__(self, console: Console) -> None:
        from IPython.display import DisplayHandle

        super().__init__(console)
        self._handle: Any = DisplayHandle()
        self._table_rows: dict[str, str] = {}
        self._redraw_time = -math.inf

    def remove_bar(self, label: str) -> None:
        self._table_rows.pop(label, None)

    def redraw(self) -> None:
        is_first_draw = self._redraw_time == -math.inf
        if is_first_draw and not self._table_rows:
            return
        send = self._handle.display if is_first_draw else self._handle.update
        table = f"<table>{''.join(self._table_rows.values())}</table>"
        send({"text/html": render_block("", table)}, raw=True)
        self._redraw_time = time.monotonic()

    def draw_bar(self, label: str, steps: int, budget_steps: int, text: str) -> None:
        bar = f'<progress value="{steps}" max="{budget_steps}"></progress>'
        style = 'style="text-align: left; white-space: pre"'
        cells = "".join(f"<td {style}>{cell}</td>" for cell in (html.escape(label), bar, text))
        self._table_rows[label] = f"<tr>{cells}</tr>"
        if time.monotonic() - self._redraw_time > _REDRAW_PERIOD_SECONDS:
            self.redraw()


class _TerminalDisplay(ProgressDisplay):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        label_column = TextColumn("{task.fields[label]}", markup=False)
        text_column = TextColumn("{task.fields[text]}", markup=False)
        self.bars = Progress(label_column, BarColumn(bar_width=10), text_column, console=console)
        self._tasks: dict[str, TaskID] = {}

    def remove_bar(self, label: str) -> None:
        if label in self._tasks:
            self.bars.remove_task(self._tasks.pop(label))

    def draw_bar(self, label: str, steps: int, budget_steps: int, text: str) -> None:
        if label not in self._tasks:
            self._tasks[label] = self.bars.add_task("", total=budget_steps, label=label, text=text)
        self.bars.update(self._tasks[label], completed=steps, text=text)


class _LineDisplay(ProgressDisplay):
    """Prints a line for each label whose text has changed, rate-limited, for a log file."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._last_lines: dict[str, tuple[float, str]] = {}

    def remove_bar(self, label: str) -> None:
        self._last_lines.pop(label, None)

    def draw_bar(self, label: str, steps: int, budget_steps: int, text: str) -> None:
        print_time, previous_text = self._last_lines.get(label, (-math.inf, ""))
        if time.monotonic() - print_time >= _LINE_PERIOD_SECONDS and text != previous_text:
            self.print_line(f"{label}  {text}")
            self._last_lines[label] = (time.monotonic(), text)
