"""Detects this host's GPUs and TPU chips, and assigns them to worker processes.

A process holds every accelerator on which JAX has initialized a backend. Only `check_platform` and
`get_traced_platform` initialize one, so a process that starts workers can call everything else.
"""

import importlib.metadata
import importlib.util
import logging
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from jaxtransfer.errors import InputError

CPU = "cpu"
CUDA = "cuda"
GPU = "gpu"
TPU = "tpu"

PLATFORM_BY_RAY_RESOURCE = {"TPU": TPU, "GPU": CUDA}
"""The JAX platform of each accelerator resource of Ray, in order of preference."""

_DEVICE_DIRECTORY = Path("/dev")
_GPU_MEMORY_FRACTION = 0.75  # What JAX preallocates by default.
_MIG_PREFIX = "MIG-"
_TPU_BOUNDS_BY_CHIP_COUNT = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
_logger = logging.getLogger(__name__)


class Accelerators(NamedTuple):
    """The visible devices of one platform."""

    platform: str
    """`cuda`, `tpu`, or `cpu` if there is no accelerator."""
    ids: tuple[str, ...] = ()

    def get_environment(
        self, worker_index: int, worker_count: int, devices_per_worker: int = 1
    ) -> dict[str, str]:
        """Returns the environment variables that restrict JAX to one worker's devices.

        Args:
            worker_index: The worker's index. Workers get consecutive groups of devices, and share
                the groups if there are more workers than groups of GPUs.
            worker_count: The number of workers on this host.
            devices_per_worker: The number of GPUs, TPU chips or simulated CPU devices in a group.

        Raises:
            InputError: The devices cannot be divided in this way.
        """
        if not self.ids:
            if devices_per_worker == 1:
                return {}
            return {"JAX_NUM_CPU_DEVICES": str(devices_per_worker)}
        group_count = len(self.ids) // devices_per_worker
        if not group_count:
            raise InputError(
                f"Each run needs {devices_per_worker} devices, but this machine's "
                f"{self.platform} device count is {len(self.ids)}."
            )
        group_index = worker_index % group_count
        device_ids = self.ids[group_index * devices_per_worker :][:devices_per_worker]
        environment = get_platform_environment(self.platform)
        if self.platform == TPU:
            if worker_count > group_count:
                raise InputError(
                    f"workers={worker_count} exceeds the {group_count} that this machine's TPU "
                    f"chip count of {len(self.ids)} allows, with {devices_per_worker} per worker. "
                    "Workers cannot share a chip."
                )
            return environment | _get_tpu_environment(device_ids)
        workers_on_group = len(range(group_index, worker_count, group_count))
        return environment | _get_gpu_environment(device_ids, workers_on_group)


def check_tpu_chip_count(chip_count: int) -> None:
    """Raises `InputError` unless libtpu can give one process `chip_count` chips of a host."""
    if chip_count not in _TPU_BOUNDS_BY_CHIP_COUNT:
        raise InputError(
            f"A worker cannot use {chip_count} TPU chips. The number of devices of each run must "
            f"be one of {list(_TPU_BOUNDS_BY_CHIP_COUNT)}."
        )


def get_platform_environment(platform: str) -> dict[str, str]:
    """Returns the environment in which JAX fails without `platform`, with no fallback to the CPU.

    >>> get_platform_environment("tpu")
    {'JAX_PLATFORMS': 'tpu,cpu'}
    """
    return {"JAX_PLATFORMS": CPU if platform == CPU else f"{platform},{CPU}"}


def find_accelerators() -> Accelerators:
    """Returns the accelerators that JAX would use, without importing JAX.

    Raises:
        InputError: `JAX_PLATFORMS` requests an accelerator that is not visible.
    """
    requested = _get_first_platform(os.environ.get("JAX_PLATFORMS")).replace(GPU, CUDA)
    for platform, list_device_ids in ((TPU, _list_tpu_ids), (CUDA, _list_gpu_ids)):
        if requested not in ("", platform):
            continue
        if device_ids := list_device_ids():
            return Accelerators(platform, tuple(device_ids))
        if requested == platform:
            raise InputError(
                f"JAX_PLATFORMS asks for {platform}, but no such device is visible. "
                "Run `jaxtransfer doctor`, or unset the variable to use the CPU."
            )
    return Accelerators(CPU)


def find_attached_platform() -> str | None:
    """Returns the platform of an attached accelerator, even if JAX's plugin for it is missing."""
    if _count_tpu_chips():
        return TPU
    return CUDA if (_DEVICE_DIRECTORY / "nvidia0").exists() else None


def has_accelerator_plugin() -> bool:
    """Returns whether a JAX plugin for any accelerator is installed."""
    return bool(_list_plugin_names()) or _has_libtpu()


def is_cuda_device(device: Any) -> bool:
    """Returns whether a `jax.Device` is an NVIDIA GPU. Every vendor's has the platform `gpu`."""
    return bool(device.platform == GPU and device.device_kind.startswith(("NVIDIA", "Tesla")))


def get_traced_platform() -> str:
    """Returns `cpu`, `tpu` or `gpu`: the platform for which JAX is tracing the calling function.

    That is the platform of the enclosing `shard_map`'s mesh, or else JAX's default. Unlike
    `jax.lax.platform_dependent`, it can select array shapes, and only one branch is traced.
    """
    import jax

    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is None:
        return jax.default_backend()
    if device.device_kind == CPU:
        return CPU
    return TPU if device.device_kind.startswith("TPU") else GPU


def check_platform() -> None:
    """Initializes JAX's backends, and checks for the first platform in `JAX_PLATFORMS`.

    Raises:
        InputError: JAX cannot use that platform.
    """
    import jax

    requested = _get_first_platform(jax.config.values["jax_platforms"])
    try:
        is_available = jax.default_backend() != CPU or requested in ("", CPU)
    except (RuntimeError, AssertionError) as error:  # JAX raises the latter without a GPU.
        if not requested:
            raise
        is_available = False
        _logger.warning("%s", error)
    if not is_available:
        raise InputError(
            f"JAX_PLATFORMS asks for {requested}, and JAX cannot use one here. "
            "Install the extra `cuda` or `tpu`, or unset JAX_PLATFORMS."
        )


def _get_tpu_environment(chip_ids: tuple[str, ...]) -> dict[str, str]:
    check_tpu_chip_count(len(chip_ids))
    return {
        "TPU_VISIBLE_CHIPS": ",".join(chip_ids),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _TPU_BOUNDS_BY_CHIP_COUNT[len(chip_ids)],
        "TPU_PROCESS_BOUNDS": "1,1,1",
    }


def _get_gpu_environment(device_ids: tuple[str, ...], worker_count: int) -> dict[str, str]:
    """Returns the variables of one of the `worker_count` workers that share `device_ids`."""
    if len(device_ids) > 1 and any(name.startswith(_MIG_PREFIX) for name in device_ids):
        raise InputError(
            f"Each run needs {len(device_ids)} devices, but a run cannot span MIG instances. "
            "Use one device, or list only whole GPUs in CUDA_VISIBLE_DEVICES."
        )
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(device_ids)}
    if worker_count == 1:
        return environment
    name = "XLA_CLIENT_MEM_FRACTION"
    deprecated_name = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    total_fraction = os.environ.get(name) or os.environ.get(deprecated_name) or _GPU_MEMORY_FRACTION
    environment[name] = f"{float(total_fraction) / worker_count:.3f}"
    if deprecated_name in os.environ:
        environment[deprecated_name] = ""  # JAX fails if both variables have a value.
    return environment


def _get_first_platform(platforms: str | None) -> str:
    return (platforms or "").partition(",")[0]


def _list_plugin_names() -> list[str]:
    return [plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")]


def _has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def _count_tpu_chips() -> int:
    """Returns JAX's count of the TPU chips on the PCI bus."""
    jax_spec = importlib.util.find_spec("jax")
    assert jax_spec
    assert jax_spec.origin
    # The module needs only the standard library, and importing it would import all of JAX.
    hardware_utils = runpy.run_path(str(Path(jax_spec.origin).parent / "_src/hardware_utils.py"))
    chip_count, _ = hardware_utils["num_available_tpu_chips_and_device_id"]()
    return int(chip_count)


def _list_tpu_ids() -> list[str]:
    if not _has_libtpu():
        return []
    # A chip is /dev/accelN up to v4, and one or two files /dev/vfio/N from v5 on.
    device_files = list(_DEVICE_DIRECTORY.glob("accel[0-9]*"))
    if not device_files:
        device_files = list(_DEVICE_DIRECTORY.glob("vfio/[0-9]*"))
    # A container sees the host's whole PCI bus, but only its own device files.
    chip_count = min(_count_tpu_chips(), len(device_files))
    return _select_visible_ids("TPU_VISIBLE_CHIPS", list(map(str, range(chip_count))))


def _list_gpu_ids() -> list[str]:
    has_cuda_plugin = any(CUDA in name for name in _list_plugin_names())
    if not (has_cuda_plugin and shutil.which("nvidia-smi")):
        return []
    result = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    # Each GPU's line is followed by an indented line for each of its MIG instances.
    gpu_listings = re.split(r"^GPU ", result.stdout, flags=re.MULTILINE)[1:]
    device_ids = list(map(str, range(len(gpu_listings))))
    if _MIG_PREFIX in result.stdout:  # CUDA's indices then differ from those of nvidia-smi.
        device_ids = []
        for listing in gpu_listings:
            uuids = re.findall(r"\(UUID: (.+?)\)", listing)
            device_ids += uuids[1:] or uuids
    return _select_visible_ids("CUDA_VISIBLE_DEVICES", device_ids)


def _select_visible_ids(variable_name: str, all_ids: list[str]) -> list[str]:
    """Returns the ids to which the user or a scheduler restricts this process, or else all."""
    if all_ids and variable_name in os.environ:
        device_ids = os.environ[variable_name].replace(" ", "").split(",")
        return [device_id for device_id in device_ids if device_id not in ("", "-1")]
    return all_ids
