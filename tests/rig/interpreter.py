"""Runs a Triton kernel in Triton's interpreter, on the memory of the CUDA double.

TRITON_INTERPRET would stop Dynamo from tracing users' kernels and Triton from compiling any, so the language is
switched to the interpreter only for the length of a launch. This file also adds what the interpreter lacks: libdevice,
BF16 and FP8 rounding, a check of every address, and reductions and scans that work on whole blocks.
"""

import ast
import contextlib
import dataclasses
import functools
import itertools
import types

import numpy as np
import scipy.special
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction

_SAME_NAME = "ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf isnan ldexp log log10 log1p log2 nextafter"
_LIBDEVICE = {
    **{name: getattr(np, name) for name in f"{_SAME_NAME} rint signbit sin sinh sqrt tan tanh trunc".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{name: getattr(scipy.special, name) for name in ("erf", "erfc", "erfcx", "erfinv")},
    "lgamma": scipy.special.gammaln,
    "nearbyint": np.rint,
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "ilogb": lambda x: np.frexp(x)[1] - 1,
    "pow": lambda x, y: np.power(x, y).astype(x.dtype),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
# NumPy has none of these types, so the interpreter holds their bits in unsigned integers.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_ABSENT = object()
_builder, _semantic = stock.interpreter_builder, stock.interpreter_semantic
_storages = []  # the first and one past the last address of each argument of the running kernel


class IllegalAddressError(RuntimeError):
    """A kernel read or wrote outside the storages of its arguments."""


def _block(data, dtype):
    data = data.astype(stock._get_np_dtype(dtype), copy=False)
    return tl.tensor(stock.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _libdevice_function(function):
    def call(*args):
        args = [_semantic.to_tensor(arg) for arg in args]
        data = function(*(arg.handle.data for arg in args))
        dtype = {"bool": tl.int1, "int32": tl.int32, "int64": tl.int64}.get(data.dtype.name, args[0].dtype)
        if any(arg.type.is_block() for arg in args):
            return _block(data, dtype)
        return tl.tensor(stock.TensorHandle(data, dtype), dtype)

    return call


def _widen(handle):
    if (narrow := _NARROW.get(handle.dtype.scalar.name)) is None:
        return handle
    return stock.TensorHandle(torch.from_numpy(handle.data.copy()).view(narrow).float().numpy(), tl.float32)


def _cast(handle, dtype, rounding=None):
    data, dtype = _widen(handle).data, dtype.scalar
    if narrow := _NARROW.get(dtype.name):
        values = torch.from_numpy(data.astype(np.float32))
        if narrow.itemsize == 1:  # Triton's conversion to FP8 saturates
            values = values.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
        data = values.to(narrow).view(torch.uint8 if narrow.itemsize == 1 else torch.uint16).numpy()
    return stock.TensorHandle(data.astype(stock._get_np_dtype(dtype)), dtype)


def _binary_op(lhs, rhs, op):
    if lhs.dtype.scalar.name not in _NARROW or lhs.data.dtype == bool:
        return stock.InterpreterBuilder.binary_op(_builder, lhs, rhs, op)
    data = op(_widen(lhs).data, _widen(rhs).data)
    if data.dtype == bool:
        return stock.TensorHandle(data, tl.int1)
    return _cast(stock.TensorHandle(data, tl.float32), lhs.dtype)


def _dot(a, b, *more):
    return stock.InterpreterBuilder.create_dot(_builder, _widen(a), _widen(b), *more)


def _check(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        if not any(start <= low and high < end for start, end in _storages):
            raise IllegalAddressError("a Triton kernel made an illegal memory access")


def _load(pointers, mask, *more):
    _check(pointers, mask)
    return stock.InterpreterBuilder.create_masked_load(_builder, pointers, mask, *more)


def _store(pointers, value, mask, *more):
    _check(pointers, mask)
    return stock.InterpreterBuilder.create_masked_store(_builder, pointers, value, mask, *more)


def _atomic(op, pointers, value, mask, *more):
    _check(pointers, mask)
    if value.dtype.scalar != tl.bfloat16:
        return stock.InterpreterBuilder.create_atomic_rmw(_builder, op, pointers, value, mask, *more)
    before = _load(pointers, mask, None, None, None, False)  # BF16 has only atomic addition
    addresses, places = np.unique(pointers.data[mask.data], return_inverse=True)
    distinct = stock.TensorHandle(addresses, pointers.dtype)
    totals = _widen(_builder.create_load(distinct, None, None, False))
    np.add.at(totals.data, places, _widen(value).data[mask.data])
    _builder.create_store(distinct, _cast(totals, tl.bfloat16), None, None)
    return before


def _combine(function, left, right, dtypes):
    results = function(*(_block(*pair) for side in (left, right) for pair in zip(side, dtypes, strict=True)))
    return [result.handle.data for result in (results if isinstance(results, tuple | tl.tuple) else [results])]


def _reduce(self, inputs):
    """Combines neighbours until one is left. A block's sizes are powers of two."""
    rank, (inputs, axis) = len(inputs[0].shape), self.unravel(inputs, self.axis)
    dtypes, arrays = [it.dtype for it in inputs], [it.handle.data for it in inputs]
    while (size := arrays[0].shape[axis]) > 1:
        left, right = ([array.take(range(first, size, 2), axis) for array in arrays] for first in (0, 1))
        arrays = _combine(self.combine_fn, left, right, dtypes)
    if not self.keep_dims:
        arrays = [array.squeeze(axis) for array in arrays]
    elif self.axis is None:
        arrays = [array.reshape([1] * rank) for array in arrays]
    return [self.to_tensor(array, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]


def _scan(self, inputs):
    """The Hillis-Steele scan."""
    dtypes, arrays = [it.dtype for it in inputs], [it.handle.data for it in inputs]
    positions, distance = np.indices(arrays[0].shape)[self.axis], 1
    while distance < arrays[0].shape[self.axis]:
        combined = _combine(self.combine_fn, [np.roll(it, distance, self.axis) for it in arrays], arrays, dtypes)
        arrays = [np.where(positions >= distance, new, old) for new, old in zip(combined, arrays, strict=True)]
        distance *= 2
    return [self.to_tensor(array, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]


def _as_python(function):
    """The body of a `triton.jit` function, with each assigned number made a tensor as the compiler would."""
    if "interpreted" not in vars(function):
        tree = ast.fix_missing_locations(stock.ASTTransformer().visit(ast.parse(function.src)))
        names = {**function.get_capture_scope(), "interpreter_semantic": _semantic}
        exec(compile(tree, f"<{function.__name__}>", "exec"), names)
        function.interpreted = names[tree.body[0].name]
    return function.interpreted


@functools.cache
def _replacements():
    """Every attribute that a launch replaces, as (owner, name, value). Triton would search for them at each call."""
    scope = stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    language = {(id(owner), name): (owner, name, vars(owner)[name]) for owner, name, _ in scope._changes}
    scope.restore()
    builder = {
        "options": dataclasses.replace(_builder.options, debug=True, sanitize_overflow=False),
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "get_bf16": lambda value: _cast(_builder.get_fp32(value), tl.bfloat16),
        "binary_op": _binary_op,
        "create_dot": _dot,
        "create_erf": lambda x: _builder.unary_op(x, scipy.special.erf),
        "create_masked_load": _load,
        "create_masked_store": _store,
        "create_atomic_rmw": _atomic,
    }
    return [
        *language.values(),
        *((_builder, name, value) for name, value in builder.items()),
        *((libdevice, name, _libdevice_function(function)) for name, function in _LIBDEVICE.items()),
        (stock.ReduceOps, "generic_reduce", _reduce),
        (stock.ScanOps, "generic_scan", _scan),
        (JITFunction, "__call__", lambda self, *args, **kwargs: _as_python(self)(*args, **kwargs)),
        (JITFunction, "__get__", lambda self, tensor, _: self if tensor is None else functools.partial(self, tensor)),
    ]


@contextlib.contextmanager
def _interpreting():
    originals = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in _replacements()]
    for owner, name, value in _replacements():
        setattr(owner, name, value)
    try:
        with np.errstate(all="ignore"), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        for owner, name, value in originals:
            delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def _argument(name, value, kind):
    if isinstance(value, torch.Tensor):
        if not value.is_cuda:
            raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
        storage = value.untyped_storage()
        _storages.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
    elif isinstance(value, float) or kind in ("i64", "fp32", "fp64"):
        dtype = tl.str_to_ty(kind or "fp32", None)
        return tl.tensor(stock.TensorHandle(np.array([value], stock._get_np_dtype(dtype)), dtype), dtype)
    return stock._implicit_cvt(value)


def launch(function, grid, arguments, signature=None):
    """Runs every program of `grid` in turn. `signature` gives the types that Inductor compiled scalars as."""
    constants = {parameter.name for parameter in function.params if parameter.is_constexpr}
    grid = (*grid, 1, 1)[:3]
    _storages.clear()
    with _interpreting():
        values = {
            name: value if name in constants else _argument(name, value, (signature or {}).get(name))
            for name, value in arguments.items()
        }
        _builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            _builder.set_grid_idx(*program)
            _as_python(function)(**values)
