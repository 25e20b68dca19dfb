"""A test double of ATen's CUDA kernels: each operator runs its CPU kernel on the same memory.

Only kernels are replaced. Autograd, autocast, composite operators, views and allocation are those of CUDA tensors.
"""

import contextlib
import functools
import hashlib
import warnings

import torch
from torch._C import DispatchKey

from tests.rig import cuda_double, fused_double

aten = torch.ops.aten
# These only allocate, view or copy bytes, so CUDA's own kernels work on the double.
_KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "_local_scalar_dense"),
    *("_efficientzerotensor", "_fused_sdp_choice", "_reshape_alias"),
    # These have no CPU kernel in some releases. `fused_double` replaces them, or the operators that call them.
    *("_flash_attention_forward", "_flash_attention_backward"),
    *("_efficient_attention_forward", "_efficient_attention_backward"),
}
# These have one kernel for every device, which launches without dispatching again.
_COMPOSITE = ["aten::copy_", "aten::convolution", "aten::convolution_backward", "aten::_grouped_mm"]
# CUDA lets these mix devices. Any other operator takes only a scalar from the CPU.
_MIXING = {"copy_", "index", "_index_put_impl_", "_assert_async"}


def on_host(tensor):
    """A CPU tensor over the memory of a CUDA tensor, which must outlive it."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if tensor.numel() == 0:  # it may be an `out` that the kernel will resize
        return alias.resize_(tensor.shape)
    alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _on_device(tensor):
    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
    if 0 in tensor.stride():
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
    on_host(result).copy_(tensor)
    return result


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_map(function, item) for item in value)
    return function(value)


@contextlib.contextmanager
def _drawing_from(generator, op):
    """Makes the CPU's draws a function of a CUDA generator's seed and offset, and advances the offset.

    They depend on the operator too: on a GPU, fused dropout and `bernoulli_` make different masks from one state.
    """
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + 4)
    state = torch.default_generator.get_state()
    digest = hashlib.sha256(f"{seed} {offset} {op._opname.rstrip('_')}".encode()).digest()
    torch.default_generator.manual_seed(int.from_bytes(digest[:7], "big"))
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def _run_on_host(op, compute, args, kwargs):
    pairs, generators = {}, [torch.cuda.default_generators[torch.cuda.current_device()]]

    def to_host(value):
        if isinstance(value, torch.Tensor):
            if value.is_cuda:
                return (pairs.get(id(value)) or pairs.setdefault(id(value), (value, on_host(value))))[1]
            if value.dim() and op._opname not in _MIXING:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {value.device} too")
        elif isinstance(value, torch.device):
            return torch.device("cpu")
        elif isinstance(value, torch.Generator):
            if value.device.type != "cuda":
                raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{value.device}'")
            generators.append(value)
            return None
        return value

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        for tensor, alias in pairs.values():
            if value is alias:
                return tensor
        return value if any(value is it for it in args) else _on_device(value)

    host_args, host_kwargs = _map(to_host, args), {name: _map(to_host, value) for name, value in kwargs.items()}
    draws = torch.Tag.nondeterministic_seeded in op.tags
    with _drawing_from(generators[-1], op) if draws else contextlib.nullcontext():
        result = compute(*host_args, **host_kwargs)
    for tensor, alias in pairs.values():
        if alias.shape != tensor.shape:
            on_host(tensor.resize_(alias.shape)).copy_(alias)
    return _map(to_device, result)


def _device_index(args, kwargs):
    """The GPU that a real kernel's device guard would make current; -1 leaves the current one."""
    given = [item for value in (*args, *kwargs.values()) for item in (value if isinstance(value, list) else [value])]
    devices = (item.device if isinstance(item, torch.Tensor) else item for item in given)
    indices = (device.index for device in devices if isinstance(device, torch.device) and device.type == "cuda")
    return next((index for index in indices if index is not None), -1)


def _as_kernel(function):
    """Hides a Python kernel from Dynamo, modes, autograd and autocast, none of which sees inside a real one."""
    hidden = torch._C.DispatchKeySet(DispatchKey.AutocastCPU).add(DispatchKey.AutocastCUDA)

    @torch.compiler.disable
    def kernel(*args, **kwargs):
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._ExcludeDispatchKeyGuard(hidden),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch.cuda.device(_device_index(args, kwargs)),
        ):
            return function(args, kwargs)

    return kernel


def _operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _by_name(name, args, kwargs):
    op = _operator(name)
    return _run_on_host(op, fused_double.ON_CPU.get(op, op), args, kwargs)


def _with_real_layout(op, real, fill, args, kwargs):
    """CUDA's host code checks the arguments, advances the generator and lays out the results; `fill` computes them."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    philox = generator.initial_seed(), generator.get_offset()
    cuda_double.load().allow_launches(True)
    try:
        results = real.call_boxed(torch._C.DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)
    finally:
        cuda_double.load().allow_launches(False)

    def to_host(value):
        return on_host(value) if isinstance(value, torch.Tensor) and value.is_cuda else value

    named = {it.name: it.default_value for it in op._schema.arguments}
    named |= dict(zip(named, args, strict=False)) | kwargs
    fill(_map(to_host, results), philox, **{name: _map(to_host, value) for name, value in named.items()})
    return results


@functools.cache
def _kernels():
    kernels = {}
    for name in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_COMPOSITE]:
        if name.startswith("aten::") and name.removeprefix("aten::").partition(".")[0] not in _KEPT:
            aliases = [it.alias_info for it in torch._C._get_schema(*name.partition(".")[::2]).returns]
            if not any(alias and not alias.is_write for alias in aliases):  # a view
                kernels[name] = _as_kernel(functools.partial(_by_name, name))
    for op, fill in fused_double.INTO_RESULTS.items():
        real = torch.library.get_kernel(op, "CUDA")
        kernels[op.name()] = _as_kernel(functools.partial(_with_real_layout, op, real, fill))
    return kernels


def register():
    """Overrides the CUDA kernels, until `_destroy` is called on the returned library."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in _kernels().items():
            library.impl(name, kernel, "CUDA", allow_override=True)
    return library
