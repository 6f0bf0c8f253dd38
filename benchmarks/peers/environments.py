"""Virtual environments for the peers, the libraries that the benchmarks compare with.

All benchmarks share them, and each is installed on first use.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Literal

PEERS_DIRECTORY = Path(__file__).parent
ROOT = PEERS_DIRECTORY.parents[1]

Peer = Literal["dopamine", "torch"]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers",
        type=Path,
        default=ROOT / ".venv-peers",
        metavar="DIR",
        help="the directory of the peers' virtual environments",
    )
    parser.add_argument(
        "--torch-python",
        default=sys.executable,
        metavar="PYTHON",
        help="the base interpreter of PyTorch's virtual environment; default: this one",
    )


def ensure_environment(peer: Peer, options: argparse.Namespace) -> Path:
    """Installs the virtual environment of `peer` if it is outdated, and returns its interpreter.

    constraints.txt pins it to the same JAX and EnvPool as jaxtransfer.
    """
    directory = options.peers.absolute() / peer
    requirements = PEERS_DIRECTORY / f"{peer}.txt"
    installed_requirements = directory / "installed.txt"
    python = directory / "bin" / "python"
    expected = requirements.read_text()
    if installed_requirements.exists() and installed_requirements.read_text() == expected:
        return python

    print(f"Installing {requirements.name} in {directory}", file=sys.stderr)
    if not python.exists():
        base_python = options.torch_python if peer == "torch" else sys.executable
        subprocess.run([base_python, "-m", "venv", directory], check=True)
    pip_install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip_install, "-r", requirements, "-c", ROOT / "constraints.txt"], check=True)
    if peer == "dopamine":
        subprocess.run([*pip_install, "--no-deps", "dopamine-rl==4.1.2"], check=True)
        # Dopamine imports this OpenAI Baselines module, which is not on PyPI, only for PPO.
        stub_package = next(directory.glob("lib/*/site-packages")) / "baselines" / "common"
        stub_package.mkdir(parents=True, exist_ok=True)
        (stub_package / "atari_wrappers.py").touch()
    installed_requirements.write_text(expected)
    return python


def run_peer_module(
    peer: Peer, options: argparse.Namespace, module: str, *arguments: str | Path
) -> None:
    """Runs a benchmark `module` in the virtual environment of `peer`."""
    python = ensure_environment(peer, options)
    subprocess.run([python, "-m", module, *arguments], cwd=ROOT, check=True)
