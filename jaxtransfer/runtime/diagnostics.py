"""The checks of `jaxtransfer doctor`: versions, devices, memory, disk and emulator frames.

Each `_check_*` function returns a detail message, or raises a `RunError` that includes the fix.
"""

import os
import platform
import shutil
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from rich import filesize

from jaxtransfer.errors import RunError, format_install_hint
from jaxtransfer.runtime import accelerators, resources

_PACKAGES = ("jaxtransfer", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "envpool")
_MIN_MEMORY_BYTES = 2 * 10**9
_MIN_DISK_BYTES = 10**9
_REINSTALL_HINT = "Reinstall with `pip install --force-reinstall --constraint constraints.txt .`"
_MEMORY_HINT = "Stop other processes, or raise the memory limit."
_DISK_HINT = "Delete files, or work on another disk."


def run_checks(game: str, sample_frames: Callable[[], Sequence[np.ndarray]]) -> dict[str, Any]:
    """Runs every check, regardless of failures.

    Args:
        game: The name of the game, for messages.
        sample_frames: Returns consecutive frames of `game`. An exception fails the frames check.

    Returns:
        The JSON fields of `jaxtransfer doctor`. A failed check's `detail` includes the fix.
    """
    versions: dict[str, str | None] = {"python": platform.python_version()}
    versions |= {package: _get_version(package) for package in _PACKAGES}
    memory_bytes = resources.get_free_memory_bytes()
    disk_bytes = shutil.disk_usage(Path.cwd()).free
    device_names: list[str] = []
    checks = {
        "versions": lambda: _check_versions(versions),
        "devices": lambda: _check_devices(device_names),
        "memory": lambda: _check_free_bytes(memory_bytes, _MIN_MEMORY_BYTES, _MEMORY_HINT),
        "disk": lambda: _check_free_bytes(disk_bytes, _MIN_DISK_BYTES, _DISK_HINT),
        "frames": lambda: _check_frames(game, sample_frames()),
    }
    results = [_run_check(name, check) for name, check in checks.items()]
    return {
        "ok": all(result["ok"] for result in results),
        "versions": versions,
        "devices": device_names,
        "cores": resources.count_usable_cores(),
        "free_memory_bytes": memory_bytes,
        "free_disk_bytes": disk_bytes,
        "checks": results,
    }


def _run_check(name: str, check: Callable[[], str]) -> dict[str, Any]:
    try:
        return {"name": name, "ok": True, "detail": check()}
    except RunError as error:
        return {"name": name, "ok": False, "detail": str(error)}
    except Exception as error:  # A broken installation can raise anything.
        detail = f"{type(error).__name__}: {str(error).rstrip('.')}. {_REINSTALL_HINT}"
        return {"name": name, "ok": False, "detail": detail}


def _get_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _check_versions(versions: dict[str, str | None]) -> str:
    for package, version in versions.items():
        if version is None:
            raise RunError(f"{package} is not installed. {_REINSTALL_HINT}")
    return "All required packages are installed."


def _check_devices(device_names: list[str]) -> str:
    """Checks a matrix product of `uint8` inputs on each device.

    Args:
        device_names: Receives the name of each device, also if the check then fails.
    """
    import jax

    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        raise RunError(
            "JAX cannot initialize its devices. Stop other processes that hold the accelerator, "
            f"or set JAX_PLATFORMS=cpu. JAX's error: {error}"
        ) from None
    device_names += [f"{device.platform}:{device.id} ({device.device_kind})" for device in devices]
    if devices[0].platform == accelerators.CPU and not os.environ.get("JAX_PLATFORMS"):
        _check_no_attached_accelerator()
    # Integers below 16 are exact even on devices that multiply in bfloat16.
    pixels, weights = np.random.default_rng(0).integers(0, 16, (2, 84, 84), np.uint8)
    expected = (pixels.astype(np.int64) @ weights).sum(axis=0)
    for name, device in zip(device_names, devices, strict=True):
        actual = _sum_product_columns(*jax.device_put((pixels, weights), device))
        if not np.array_equal(actual, expected):
            raise RunError(
                f"{name} computes an incorrect matrix product. Check its driver. {_REINSTALL_HINT}"
            )
    return "Every device computes a matrix product correctly."


def _check_no_attached_accelerator() -> None:
    attached_platform = accelerators.find_attached_platform()
    if attached_platform:
        install_hint = format_install_hint(attached_platform)  # Extras are named after platforms.
        raise RunError(
            f"This machine has a {attached_platform} device that JAX does not use. "
            f"{install_hint}. Or set JAX_PLATFORMS=cpu to use the CPU."
        )


def _sum_product_columns(pixels: Any, weights: Any) -> np.ndarray:
    import jax

    sum_columns = jax.jit(lambda a, b: (a.astype("float32") @ b.astype("float32")).sum(axis=0))
    return np.asarray(sum_columns(pixels, weights))


def _check_free_bytes(free_bytes: int, min_bytes: int, hint: str) -> str:
    detail = f"{filesize.decimal(free_bytes)} is free"
    if free_bytes < min_bytes:
        raise RunError(f"{detail}, below the minimum of {filesize.decimal(min_bytes)}. {hint}")
    return f"{detail}."


def _check_frames(game: str, frames: Sequence[np.ndarray]) -> str:
    if any(frame.min() == frame.max() for frame in frames):
        raise RunError(f"A frame of {game} is blank. {_REINSTALL_HINT}")
    distinct_count = len({frame.tobytes() for frame in frames})
    detail = f"{distinct_count} of {len(frames)} frames of {game} are distinct"
    min_count = len(frames) // 4
    if distinct_count < min_count:
        raise RunError(f"{detail}, below the minimum of {min_count}. {_REINSTALL_HINT}")
    return f"{detail}, and none is blank."
