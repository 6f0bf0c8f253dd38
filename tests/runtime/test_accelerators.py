import glob
import importlib.metadata
import subprocess
import sys
import types

import pytest

from jaxtransfer import InputError
from jaxtransfer.executors import local
from jaxtransfer.runtime import accelerators

FRACTION_NAMES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
MIG_LISTING = """GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-a)
  MIG 3g.40gb     Device  0: (UUID: MIG-b)
  MIG 3g.40gb     Device  1: (UUID: MIG-c)
GPU 1: NVIDIA H100 80GB HBM3 (UUID: GPU-d)
"""


@pytest.fixture
def add_devices(tmp_path, monkeypatch):
    """A function that fakes device files, the PCI bus, `nvidia-smi` and JAX's plugins."""
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS", *FRACTION_NAMES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(accelerators, "_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(local, "PROCESS_OVERHEAD_BYTES", 1)

    def add_devices(gpu_count=0, tpu_files=(), pci_addresses=("04.0", "05.0")):
        for address in pci_addresses if tpu_files else ():
            directory = tmp_path / f"sys/bus/pci/devices/0000:00:{address}"
            directory.mkdir(parents=True)
            (directory / "vendor").write_text("0x1ae0\n")
            (directory / "device").write_text("0x0076\n")
        monkeypatch.setattr(glob, "glob", lambda path: list(map(str, tmp_path.glob(path[1:]))))
        plugins = [types.SimpleNamespace(name="xla_cuda13")]
        monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: plugins)
        monkeypatch.setitem(sys.modules, "libtpu", types.SimpleNamespace(__spec__=object()))
        lines = "".join(f"echo 'GPU {n}: NVIDIA H100 (UUID: GPU-{n})'\n" for n in range(gpu_count))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
        (tmp_path / "nvidia-smi").chmod(0o755)
        (tmp_path / "vfio").mkdir()
        for name in tpu_files:
            (tmp_path / name).touch()

    return add_devices


def read_worker_variables(worker_count, *names):
    # On an accelerator, a run's arrays do not count against the host's memory.
    workers = local.LocalExecutor().make_workers(worker_count, [10**15] * 8)
    return [" ".join(str(worker.environment.get(name)) for name in names) for worker in workers]


def test_workers_get_one_visible_gpu_each(add_devices, monkeypatch):
    add_devices(gpu_count=4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    values = read_worker_variables(None, "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES")
    assert values == ["cuda,cpu 3", "cuda,cpu 1"]


def test_workers_on_same_gpu_split_memory(add_devices):
    add_devices(gpu_count=2)
    values = read_worker_variables(3, "CUDA_VISIBLE_DEVICES", *FRACTION_NAMES)
    assert values == ["0 0.375 None", "1 None None", "0 0.375 None"]


@pytest.mark.parametrize("name", FRACTION_NAMES)
def test_workers_split_user_memory_fraction_in_form_that_jax_accepts(name, monkeypatch):
    from jaxlib import xla_client

    monkeypatch.setenv(name, "0.9")
    environment = accelerators.Accelerators("cuda", ("0",)).get_environment(0, 3)
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.3


def test_mig_instances_replace_their_gpu(add_devices, tmp_path):
    add_devices()
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{MIG_LISTING}'")
    devices = accelerators.find_accelerators()
    assert devices.ids == ("MIG-b", "MIG-c", "GPU-d")
    with pytest.raises(InputError, match="cannot span MIG"):
        devices.get_environment(0, 1, devices_per_worker=2)


@pytest.mark.parametrize(("file_count", "expected_count"), [(8, 4), (1, 1)])
def test_tpu_chip_with_two_pci_functions_counts_once(add_devices, file_count, expected_count):
    add_devices(
        tpu_files=[f"vfio/{index}" for index in range(file_count)],
        pci_addresses=[f"0{chip}.{function}" for chip in range(4) for function in range(2)],
    )
    assert len(accelerators.find_accelerators().ids) == expected_count


def test_passthrough_device_is_not_tpu(add_devices):
    add_devices(tpu_files=["vfio/0"], pci_addresses=())
    assert accelerators.find_accelerators() == ("cpu", ())


def test_counting_tpu_chips_does_not_import_jax():
    script = (
        "import sys; from jaxtransfer.runtime import accelerators; "
        "accelerators.find_attached_platform(); assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_workers_get_consecutive_groups_of_gpus(add_devices):
    devices = accelerators.Accelerators("cuda", tuple("76543"))
    environments = [devices.get_environment(index, 3, devices_per_worker=2) for index in range(3)]
    assert [x["CUDA_VISIBLE_DEVICES"] for x in environments] == ["7,6", "5,4", "7,6"]
    assert [x.get("XLA_CLIENT_MEM_FRACTION") for x in environments] == ["0.375", None, "0.375"]
    with pytest.raises(InputError, match=r"needs 6 devices.* count is 5"):
        devices.get_environment(0, 1, devices_per_worker=6)


@pytest.mark.parametrize(
    ("chip_count", "expected_chips", "expected_bounds"),
    [(2, "6,7", "1,2,1"), (4, "4,5,6,7", "2,2,1"), (8, "0,1,2,3,4,5,6,7", "2,4,1")],
)
def test_last_worker_gets_tpu_chip_bounds(chip_count, expected_chips, expected_bounds):
    worker_count = 8 // chip_count
    devices = accelerators.Accelerators("tpu", tuple("01234567"))
    environment = devices.get_environment(worker_count - 1, worker_count, chip_count)
    assert environment["TPU_VISIBLE_CHIPS"] == expected_chips
    assert environment["TPU_CHIPS_PER_PROCESS_BOUNDS"] == expected_bounds
    with pytest.raises(InputError, match="cannot share a chip"):
        devices.get_environment(0, worker_count + 1, chip_count)


def test_unsupported_tpu_chip_count_is_rejected():
    with pytest.raises(InputError, match=r"cannot use 3 TPU chips.*\[1, 2, 4, 8\]"):
        accelerators.Accelerators("tpu", tuple("0123")).get_environment(0, 1, 3)


def test_cpu_worker_simulates_devices():
    devices = accelerators.Accelerators("cpu")
    assert devices.get_environment(0, 2) == {}
    assert devices.get_environment(0, 2, devices_per_worker=4) == {"JAX_NUM_CPU_DEVICES": "4"}


@pytest.mark.parametrize("tpu_files", [("accel0", "accel1"), ("vfio/0", "vfio/1", "vfio/vfio")])
def test_workers_get_exclusive_tpu_chips(add_devices, tpu_files):
    add_devices(tpu_files=tpu_files)
    values = read_worker_variables(None, "JAX_PLATFORMS", "TPU_VISIBLE_CHIPS", "TPU_PROCESS_BOUNDS")
    assert values == ["tpu,cpu 0 1,1,1", "tpu,cpu 1 1,1,1"]
    with pytest.raises(InputError, match=r"workers=3 exceeds .* chip count of 2"):
        read_worker_variables(3)


def test_find_accelerators_respects_jax_platforms(add_devices, monkeypatch):
    add_devices(gpu_count=1)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert accelerators.find_accelerators() == ("cpu", ())
    monkeypatch.setenv("JAX_PLATFORMS", "tpu,cpu")
    with pytest.raises(InputError, match="asks for tpu"):
        accelerators.find_accelerators()


@pytest.mark.parametrize(
    ("platform", "device_kind", "expected"),
    [
        ("gpu", "NVIDIA H100", True),
        ("gpu", "Tesla T4", True),
        ("gpu", "AMD Instinct MI300X", False),
        ("cpu", "cpu", False),
    ],
)
def test_is_cuda_device_matches_only_nvidia_gpus(platform, device_kind, expected):
    device = types.SimpleNamespace(platform=platform, device_kind=device_kind)
    assert accelerators.is_cuda_device(device) == expected


def test_check_platform_rejects_cpu_fallback(monkeypatch):
    accelerators.check_platform()
    config = types.SimpleNamespace(values={"jax_platforms": "cuda,cpu"})
    fake_jax = types.SimpleNamespace(config=config, default_backend=lambda: "cpu")
    monkeypatch.setitem(sys.modules, "jax", fake_jax)
    with pytest.raises(InputError, match="asks for cuda, and JAX cannot use one here"):
        accelerators.check_platform()
