"""Builds Inductor's C++ kernels many to a library, for long runs of generated cases.

Inductor starts the compiler once for each kernel, and that is most of a small program's time. Here a kernel waits
until one is called, and then all that wait are built together with little optimization. Their source is unchanged.
"""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from torch._inductor import cpp_builder
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"
_SCALARS = {"int64_t": ctypes.c_int64, "uintptr_t": ctypes.c_size_t, "float": ctypes.c_float, "double": ctypes.c_double}
# An exception may not cross ctypes, so each kernel is called through this, which returns its message.
_ENTRY = """
extern "C" const char* call_{index}({parameters}) {{
  static std::string message;
  try {{ kernel_{index}({arguments}); }}
  catch (const std::exception& error) {{ return (message = error.what()).data(); }}
  return nullptr;
}}
"""
_waiting = []


@functools.cache
def _command():
    """Inductor's own compiler and flags but for the optimization level, and its header precompiled with them."""
    options = cpp_builder.CppTorchDeviceOptions(vec_isa=pick_vec_isa(), device_type="cpu", shared=True)
    flags = [f"-{flag}" for flag in options.get_cflags() if flag not in ("O3", "g1")]
    flags += [f"-D{name.strip()}" for name in options.get_definitions()]
    flags += [f"-I{folder}" for folder in options.get_include_dirs()]
    command = [options.get_compiler(), *flags, *" ".join(options.get_passthrough_args()).split(), "-Og", "-w", "-pipe"]
    key = hashlib.sha256(repr((command, torch.__version__)).encode()).hexdigest()[:16]
    header = Path(default_cache_dir(), "precompiled_headers", f"batch-{key}.h")
    if not (precompiled := header.with_suffix(".h.gch")).exists():
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text(_PREFIX + "\n")
        partial = header.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-c", "-xc++-header", header, "-o", partial], check=True)
        partial.replace(precompiled)
    return [*command, "-include", header]


def _build(kernels):
    # Loaded globally, this gives the kernels what they call in PyTorch with no time spent on linking.
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"), ctypes.RTLD_GLOBAL)
    source = "".join(kernel.source_as(index) for index, kernel in enumerate(kernels))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/{hashlib.sha256(source.encode()).hexdigest()}.so"
        subprocess.run([*_command(), "-xc++", "-", "-o", path], input=source, text=True, check=True)
        library = ctypes.CDLL(path)
    for index, kernel in enumerate(kernels):
        kernel.function = library[f"call_{index}"]
        kernel.function.argtypes = [ctypes.c_void_p if "*" in it else _SCALARS[it] for it in kernel.types]
        kernel.function.restype = ctypes.c_char_p


class _Kernel:
    def __init__(self, types, source):
        self.types, self.source, self.function = [it.removeprefix("const ") for it in types], source, None

    def source_as(self, index):
        parameters = ", ".join(f"{kind} a{at}" for at, kind in enumerate(self.types))
        arguments = ", ".join(f"a{at}" for at in range(len(self.types)))
        source = re.sub(r"(void\s+)kernel\(", rf"\1kernel_{index}(", self.source.replace(_PREFIX, ""), count=1)
        return source + _ENTRY.format(index=index, parameters=parameters, arguments=arguments)

    def __call__(self, *args):
        if self.function is None:
            kernels = list(dict.fromkeys([self, *_waiting]))
            _waiting.clear()  # first, so that a kernel that does not compile fails only its own case
            _build(kernels)
        if message := self.function(*(arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args)):
            raise RuntimeError(message.decode())


@functools.cache
def _kernel(types, source):
    _waiting.append(_Kernel(types, source))
    return _waiting[-1]


def install():
    AsyncCompile.cpp_pybinding = lambda _, types, source: _kernel(tuple(types), source)
