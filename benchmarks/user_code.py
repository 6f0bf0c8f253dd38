"""Measures surgery by index and the cost of the user's own code, at two sizes.

Each line is one call from Python, or one whole command. Compilation is included.

    python benchmarks/user_code.py
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import optax

import jaxtransfer as jt

MODULE = "def compute_loss(inputs):\n    return inputs.builtin.loss\n"
USER_SETTINGS = ("--set=agent.optimizer=optax:adam", "--set=agent.loss=losses:compute_loss")
SOURCES = ["zoo:Pong", "zoo:Gopher"]
UNITS = {"conv_0": {"zoo:Pong": range(8), "zoo:Gopher": range(8, 16)}}
UNITS_SETTING = '--set=graft.units={conv_0={"zoo:Pong"=[0,1,2],"zoo:Gopher"=[8,9]}}'


@contextlib.contextmanager
def print_seconds(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{label}: {time.perf_counter() - start:.2f} s", flush=True)


def run_command(*arguments: str) -> None:
    command = [sys.executable, "-m", "jaxtransfer", *arguments]
    subprocess.run(command, check=True, capture_output=True)


def time_surgery(state_count: int) -> None:
    with print_seconds(f"plan_graft, {state_count:,} states"):
        plan = jt.plan_graft("Qbert", SOURCES, strategy="mix", units=UNITS, states=state_count)
    with print_seconds("  apply"):
        model, _ = plan.apply()
    with print_seconds("  replace_params"):
        model.replace_params(plan.random_model.params)
    arguments = ["--source=zoo", "--strategy=mix", f"--set=graft.states={state_count}"]
    with print_seconds("  the graft command"):
        run_command("graft", "Qbert", *arguments, UNITS_SETTING, f"--out={state_count}.safetensors")


def time_training(steps: int) -> None:
    config = jt.preset("fast", {"eval.episodes": 0}, game="Pong", steps=steps)
    user_code = {"optimizer": optax.adam, "loss_fn": lambda inputs: inputs.builtin.loss}
    for name, code, settings in (("built-in", {}, ()), ("own", user_code, USER_SETTINGS)):
        with print_seconds(f"train with {name} code, {steps:,} steps"):
            jt.train(config, f"python-{name}-{steps}", progress=False, **code)
        arguments = [f"--steps={steps}", "--set=eval.episodes=0", *settings]
        with print_seconds("  the train command"):
            run_command("train", "Pong", *arguments, f"--out=command-{name}-{steps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=5_000, help="target states of the graft")
    parser.add_argument("--steps", type=int, default=20_000, help="the budget of each run")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="factors on both")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path("losses.py").write_text(MODULE)
        for scale in arguments.scales:
            time_surgery(scale * arguments.states)
            time_training(scale * arguments.steps)


if __name__ == "__main__":
    main()
