"""The total that `recut fit` predicts, against the allocator's peak over a whole run with the options pasted in."""

import pytest

from tests.distributed.ranks import in_processes

pytest.importorskip("peft")
from benchmarks.fit import Case, measure, predict

CASES = [Case("llama", room="tight"), Case("qwen3_moe", lora=16, batch=1)]


def predicted_and_measured():
    answers = [predict(case) for case in CASES]
    return [(answer, measure(case, answer)) for case, answer in zip(CASES, answers, strict=True)]


def test_the_total_is_within_a_tenth_of_the_measured_peak():
    (results,) = in_processes(predicted_and_measured, ranks=1, timeout=500)
    for answer, measured in results:
        assert answer["peak_bytes"] == pytest.approx(measured, rel=0.1)
        assert answer["fits"] and measured <= answer["device_bytes"]
    assert results[0][0]["added_time"] > 0 and results[0][0]["rewrites"] == ["tile_loss"]
