"""Process-wide settings: the allocator, threads, the compilation cache and standard output."""

import contextlib
import ctypes
import os
import platform
import sys
from collections.abc import Iterator

import platformdirs

from jaxtransfer.runtime import accelerators, resources

# Parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_MAX_CACHE_BYTES = 1 << 30
_MIN_CACHED_COMPILE_SECONDS = 0.2

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


def configure_process() -> None:
    """Configures malloc, XLA's thread count under a CPU quota, and JAX's compilation cache.

    It is idempotent, and initializes no backend. Call it before JAX starts its threads, which
    otherwise keep the malloc arenas that they already have.
    """
    _configure_malloc()
    os.environ.update(resources.get_thread_environment())
    _enable_compilation_cache()


@contextlib.contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirects the file descriptor, so that native libraries cannot write among the results."""
    sys.stdout.flush()
    saved_descriptor = os.dup(_STDOUT_DESCRIPTOR)
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_descriptor, _STDOUT_DESCRIPTOR)
        os.close(saved_descriptor)


def _configure_malloc() -> None:
    """Makes glibc reuse freed blocks of up to 256 MB instead of returning them to the kernel.

    XLA's CPU backend allocates its scratch buffers in every call, and glibc would map new pages
    each time. The page faults can take a third of an update.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 256 << 20)
    mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    # A thread's 64 MB heaps ignore the trim threshold. An empty one is retained only as padding.
    mallopt(_M_TOP_PAD, 64 << 20)
    # Only the main arena can retain a larger block. An accelerator does not need that, and its
    # many emulator threads would contend for a single arena.
    if not accelerators.has_accelerator_plugin():
        mallopt(_M_ARENA_MAX, 1)


def _enable_compilation_cache() -> None:
    """Enables the cache in the user's cache directory, unless JAX already has a directory."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    with contextlib.suppress(OSError):  # A read-only home directory only costs compilation time.
        directory = platformdirs.user_cache_path("jaxtransfer", ensure_exists=True) / "xla"
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_CACHED_COMPILE_SECONDS)
