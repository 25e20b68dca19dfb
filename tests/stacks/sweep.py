"""Trains every causal language model in transformers under recut, and compares it with the same model and no recompute.

    python -m tests.stacks.sweep [ARCHITECTURE ...] [--check NAME ...] [--traceback]

To add a check, list a function in CHECKS. It takes an architecture's name, and raises if anything is wrong.
"""

import argparse
import collections
import contextlib
import functools
import gc
import resource
import sys
import traceback
import warnings

import torch
import transformers

import recut
from benchmarks import launch, meter
from recut.runtime.capture.blocks import calls_captured
from recut.runtime.replay.wrapper import calls_wrapped
from tests.stacks.architectures import NAMES, VOCABULARY, tiny_model

STEPS = 3  # a budget records the first, and follows its plan from the second on; the third is padded
TOLERANCE = 1e-4
_MOST_PEAK = 1.05
_CACHES = ("past_key_values", "cache_params", "state")
_REVERSIBLE = ("reformer",)  # its layers run without gradients, and its own backward computes them again
_MEMORY_BYTES = 6 * 2**30  # a forward may allocate by a default size, and must then fail alone


def _batch(step, shape, is_padded):
    tokens = torch.randint(3, VOCABULARY - 64, shape, generator=torch.Generator().manual_seed(step))
    mask = torch.ones_like(tokens)
    mask[0, 24:] = not is_padded
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def _contents(value, path):
    """The tensors and numbers in a cache, by their paths."""
    if isinstance(value, torch.Tensor | int | float):
        yield path, torch.as_tensor(value).detach().clone()
    elif isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _contents(part, f"{path}.{key}")
    elif type(value).__module__.startswith("transformers") and not isinstance(value, transformers.PreTrainedConfig):
        yield from _contents(vars(value), path)


def train(model, peaks=None):
    """For each step: its gradients, and its loss with the buffers and the cache as they are after backward.

    Given a list for `peaks`, it trains as a trainer would instead: on larger, padded batches, with the default cache.
    """
    history, keeps_cache = [], peaks is None and getattr(model.config.get_text_config(), "use_cache", False)
    keeps_cache = keeps_cache and model.config.model_type != "rwkv"  # it writes to its cache in place

    def run(step):
        torch.manual_seed(step)
        inputs = _batch(step, (2, 32), step == STEPS - 1) if peaks is None else _batch(step, (8, 48), True)
        result = model(**inputs, **({"use_cache": True} if keeps_cache else {}))
        result = {name: result.get(name) for name in ("loss", *(_CACHES if keeps_cache else ()))}
        result["loss"].backward()
        history.append(result)

    for step in range(STEPS):
        model.zero_grad()
        run(step) if peaks is None else peaks.append(meter.peak_of(functools.partial(run, step)))
        state = dict(_contents(history.pop() | dict(model.named_buffers()), "result"))
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        history.append((gradients, state))
    return history


@functools.lru_cache(maxsize=1)
def plain_training(name):
    """Raises if an architecture does not train without recut."""
    history = train(tiny_model(name))
    if not all(gradient.isfinite().all() for gradients, _ in history for gradient in gradients.values()):
        raise ArithmeticError("its gradients are not finite")
    return history


def assert_lowest_peak(name):
    """The highest of three steps under "min", against the same with the library's own checkpointing if it has any."""
    stock, stock_peaks, peaks = tiny_model(name), [], []
    expected = train(stock, plain_peaks := [])
    if stock.supports_gradient_checkpointing:
        (stock := tiny_model(name)).activation_checkpointing_enable()
        with contextlib.suppress(RuntimeError):  # some do not train with it
            train(stock, stock_peaks)
    notes = _assert_same(name, expected, peaks, budget="min")
    ratio = max(peaks) / max(stock_peaks if len(stock_peaks) == STEPS else plain_peaks)
    print(f"peak {name}: {ratio:.2f} of checkpointing's")
    assert ratio <= _MOST_PEAK, f"its peak is {ratio:.2f} of checkpointing's"
    return notes


def assert_same_training(name, **options):
    """Returns why any blocks were not captured."""
    return _assert_same(name, plain_training(name), None, **options)


def _assert_same(name, expected, peaks, **options):
    wrapped, captured = calls_wrapped(), calls_captured()
    history = train(model := recut.apply(tiny_model(name), **options), peaks)
    is_replayed = calls_wrapped() > wrapped or any(plan.replayed for plan in recut.plans(model))
    is_replayed |= peaks is not None and calls_captured() > captured  # where gradients set the peak, none need be
    assert is_replayed or name in _REVERSIBLE, "no block was recomputed"
    is_tiled = any(plan.rewrites for plan in recut.plans(model))
    for step, ((gradients, state), (plain_gradients, plain_state)) in enumerate(zip(history, expected, strict=True)):
        assert gradients.keys() == plain_gradients.keys(), f"step {step}: other weights have gradients"
        # A gradient that is zero in exact arithmetic, as a key's bias has, is only rounding.
        floor = 1e-3 * max(gradient.norm() for gradient in plain_gradients.values())
        for weight, plain in plain_gradients.items():
            error = (gradients[weight] - plain).norm() / plain.norm().clamp(min=floor)
            assert error <= TOLERANCE, f"step {step}: the gradient of {weight} is off by {error:.2g}"
        torch.testing.assert_close(state, plain_state, equal_nan=True)
        assert is_tiled or torch.equal(state["result.loss"], plain_state["result.loss"]), (
            f"step {step}: the loss differs"
        )
    notes = [note for plan in recut.plans(model) for note in plan.notes]
    return notes if is_replayed else ["no block ran with gradients"]


CHECKS = {
    "min": assert_lowest_peak,
    "per_block": functools.partial(assert_same_training, policy="per_block"),
    "wrappers": functools.partial(assert_same_training, budget="min", capture=False),
}


def _fault(function, name, shows_traceback, notes=None):
    try:
        result = function(name)
    except Exception as error:
        if shows_traceback:
            traceback.print_exc()
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if notes is not None:
        notes += result
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES, metavar="ARCHITECTURE", help="by default, all")
    parser.add_argument("--check", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--traceback", action="store_true")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(NAMES)):
        parser.error(f"transformers has no causal language model named {', '.join(unknown)}")
    if not launch.is_rank():  # which has the allocator meter
        return launch.launch("tests.stacks.sweep", sys.argv[1:], ranks=1)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    unbuilt, failed, uncaptured = {}, collections.defaultdict(list), set()
    for name in options.names:
        gc.collect()
        gc.freeze()  # the meter collects before each step, and need not scan the libraries
        if fault := _fault(plain_training, name, options.traceback):
            unbuilt[name] = fault
            continue
        for check in options.check:
            if fault := _fault(CHECKS[check], name, options.traceback, notes := []):
                failed[check].append(name)
            uncaptured.update([name] if notes else [])
            print(f"FAIL {name} {check}: {fault}" if fault else f"ok {name} {check}", *notes, flush=True)
    for name, fault in unbuilt.items():
        print(f"not built {name}: {fault}")
    built = len(options.names) - len(unbuilt)
    print(f"{built} of {len(options.names)} architectures train without recut")
    print(f"{len(uncaptured)} have a block that is not captured", *sorted(uncaptured))
    for check in options.check:
        print(f"{check}: {built - len(failed[check])} of {built} hold", *failed[check])
    return any(failed.values()) or not built


if __name__ == "__main__":
    sys.exit(main())
