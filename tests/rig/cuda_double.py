"""Builds and loads cuda_double.cpp, the test double of the CUDA runtime."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "recut-rig"


def _build():
    import triton

    root = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{root} {torch.__version__}".encode()).hexdigest()[:16]
    library = CACHE / f"cuda_double-{key}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # The runtime's own headers come first. Triton ships the few that they include and that their wheel lacks.
        headers = [root / "include", *(root.parent / "nvidia").glob("*/include")]
        headers.append(Path(triton.__file__).parent / "backends/nvidia/include")
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-isystem{it}" for it in headers)]
        libraries = [f"-L{root / 'lib'}", "-lc10", "-lc10_cuda"]
        subprocess.run([os.environ.get("CXX", "g++"), *flags, SOURCE, "-o", partial, *libraries], check=True)
        partial.replace(library)
    return library


@functools.cache
def load():
    """Installs the double for the rest of the process, and returns its library."""
    library = ctypes.CDLL(str(_build()))
    library.count_launches.restype = ctypes.c_long
    library.count_triton_launch.restype = ctypes.c_bool
    if library.install() or not torch.cuda.is_available():
        raise RuntimeError("PyTorch does not see the CUDA double. Call rig.install() before anything asks for a GPU.")
    torch.cuda.init()
    library.poison_allocations()
    return library
