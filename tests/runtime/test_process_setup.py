import os
import platform
import subprocess
import sys

import pytest

_COUNT_PAGE_FAULTS = """
import resource, sys, threading
from jaxtransfer.runtime import accelerators, process_setup

def allocate_scratch_buffers():
    live_buffer = bytearray(40 << 20)  # With this, a scratch buffer overflows the first heap.
    for _ in range(3):
        fault_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bytearray(int(sys.argv[1]) << 20)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - fault_count)

accelerators.has_accelerator_plugin = lambda: False
process_setup._configure_malloc()
threading.Thread(target=allocate_scratch_buffers).start()
"""

_CONFIGURE_TWICE = """
import importlib, pkgutil, sys
from jaxtransfer import runtime

for module in pkgutil.iter_modules(runtime.__path__):
    importlib.import_module(f"jaxtransfer.runtime.{module.name}")
assert "jax" not in sys.modules
runtime.process_setup.configure_process()

import jax

print(jax.config.jax_compilation_cache_dir)
jax.config.update("jax_compilation_cache_dir", "custom")
runtime.process_setup.configure_process()
print(jax.config.jax_compilation_cache_dir)
assert not jax._src.xla_bridge.backends_are_initialized()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="mallopt requires glibc.")
@pytest.mark.parametrize("megabytes", ["30", "100"])  # Below and above a thread's heap size.
def test_malloc_reuses_freed_pages_in_thread(megabytes):
    fault_count = subprocess.check_output([sys.executable, "-c", _COUNT_PAGE_FAULTS, megabytes])
    assert int(fault_count) < 10


@pytest.mark.skipif(sys.platform != "linux", reason="The cache directory differs by platform.")
def test_configure_process_defaults_cache_directory_without_initializing_backend(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-c", _CONFIGURE_TWICE]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.splitlines() == [str(tmp_path / "jaxtransfer/xla"), "custom"]
