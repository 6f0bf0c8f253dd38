"""The execution options that suit a CPU, a GPU or a TPU."""

from typing import Any, NamedTuple

import jax

from jaxtransfer.agents.schedules import Schedules
from jaxtransfer.config import Config
from jaxtransfer.errors import InputError
from jaxtransfer.runtime.accelerators import is_cuda_device

DEFAULT_CUDA_GRAPH_COMMANDS = (
    *(["COLLECTIVES_KERNEL"] if jax.__version_info__ >= (0, 12, 2) else []),
    "CONDITIONAL",
    "CUBLAS",
    "CUBLASLT",
    "CUDNN",
    "CUSTOM_CALL",
    "DYNAMIC_SLICE_FUSION",
    "FUSION",
)
"""The command types that XLA records in CUDA graphs. A compiler option replaces the whole list."""

# The two additions dominate an update.
_CUDA_GRAPH_COMMANDS = ",".join([*DEFAULT_CUDA_GRAPH_COMMANDS, "CONVOLUTION", "WHILE"])
_MIN_ENVS_FOR_TWO_GROUPS = 32  # With fewer, the extra call costs more than the overlap saves.


class BackendOptions(NamedTuple):
    """The `hardware` config, with its automatic values resolved for a device."""

    bfloat16: bool
    """Whether forward passes use mixed precision."""
    groups: int
    """The number of environment groups that step alternately."""
    updates_per_call: int
    """The number of updates in one compiled call."""
    queues_updates: bool
    """Whether a call may be dispatched before the previous one has finished."""
    compiler_options: dict[str, Any]


def resolve_backend_options(config: Config, device: Any, num_devices: int) -> BackendOptions:
    """Returns the options for running `config` on `num_devices` devices like `device`."""
    hardware = config.hardware
    on_cpu = device.platform == "cpu"
    bfloat16 = hardware.precision == "bfloat16"
    if hardware.precision == "auto":
        bfloat16 = _has_native_bfloat16(device)
    compiler_options = {}
    if hardware.cuda_graphs and is_cuda_device(device):
        compiler_options["xla_gpu_enable_command_buffer"] = _CUDA_GRAPH_COMMANDS
    return BackendOptions(
        bfloat16=bfloat16,
        groups=_resolve_group_count(config, on_cpu, num_devices),
        # On a CPU, convolutions are over ten times slower inside a compiled loop.
        updates_per_call=1 if on_cpu else _count_fused_updates(config),
        # Multiple CPU devices deadlock when about thirty calls with an all-reduce are queued.
        queues_updates=not on_cpu or num_devices == 1,
        compiler_options=compiler_options,
    )


def check_group_count(config: Config, num_devices: int) -> None:
    """Raises an `InputError` if `hardware.groups` does not divide each device's environments."""
    num_envs = config.env.num_envs
    envs_per_device = num_envs // num_devices
    if config.hardware.groups == 2 and envs_per_device % 2:
        raise InputError(
            "hardware.groups=2 requires an even number of environments on each device, but "
            f"env.num_envs={num_envs} and devices={num_devices} give {envs_per_device}."
        )


def _has_native_bfloat16(device: Any) -> bool:
    if is_cuda_device(device):
        return float(device.compute_capability) >= 8
    return bool(device.platform == "tpu")


def _resolve_group_count(config: Config, on_cpu: bool, num_devices: int) -> int:
    check_group_count(config, num_devices)
    num_envs = config.env.num_envs
    envs_per_device = num_envs // num_devices
    if config.hardware.groups:
        return config.hardware.groups
    if on_cpu or envs_per_device % 2:
        return 1
    return 2 if num_envs // jax.process_count() >= _MIN_ENVS_FOR_TWO_GROUPS else 1


def _count_fused_updates(config: Config) -> int:
    """Returns the number of updates in one vector step, or in one epoch over a rollout."""
    if config.rollout:
        return config.rollout.minibatches
    schedules = Schedules(config)
    update_count = schedules.count_updates(schedules.warmup_steps + config.env.num_envs, rows=0)
    return max(1, int(update_count))
