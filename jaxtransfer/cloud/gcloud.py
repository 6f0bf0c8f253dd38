"""Runs the Google Cloud CLI. Arguments are passed as a list, so no local shell parses them."""

import json
import subprocess
from collections.abc import Sequence
from typing import Any

from jaxtransfer.config.launch import LaunchConfig
from jaxtransfer.errors import InputError, RunError

type Command = Sequence[str]

_TIMEOUT_SECONDS = 1800


class GcloudError(RunError):
    """A gcloud command failed. The message is gcloud's."""


def build_command(config: LaunchConfig, subcommand: str, *arguments: str) -> Command:
    """Returns a non-interactive command that does not depend on the user's default project."""
    return ["gcloud", *subcommand.split(), *arguments, f"--project={config.project}", "--quiet"]


def run_command(command: Command) -> str:
    """Returns the standard output of `command`, or raises `GcloudError` if it fails."""
    try:
        result = subprocess.run(
            command, input="", capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except FileNotFoundError:
        raise InputError(
            "gcloud is not on the PATH. Install the Google Cloud CLI, and run `gcloud init`."
        ) from None
    except subprocess.TimeoutExpired:
        raise GcloudError(f"gcloud timed out after {_TIMEOUT_SECONDS // 60} minutes.") from None
    # On a server error, Compute Engine's list commands only warn, and print an empty list.
    if result.returncode or "Some requests did not succeed" in result.stderr:
        message = " ".join(result.stderr.rpartition("ERROR: ")[2].split())
        raise GcloudError(message or f"gcloud exited with status {result.returncode}.")
    return result.stdout


def run_list_command(command: Command) -> list[dict[str, Any]]:
    """Returns the parsed JSON output of a `list` command."""
    return json.loads(run_command([*command, "--format=json"]))
