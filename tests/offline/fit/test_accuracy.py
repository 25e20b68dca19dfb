"""The total that `recut fit` predicts, against the allocator's peak over a whole run with the line that it prints."""

import pytest

from tests.distributed.ranks import in_processes

pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")
from benchmarks.fit import Case, measure, predict
from recut.offline.fit.job import Quantization

CASES = {
    "nf4": Case("llama", "loose", {"batch": 1, "lora": 16, "quantize": Quantization.NF4}),
    # Its first call sets up state, so every later step runs other graphs than those that were planned.
    "int8": Case("llama", "tight", {"lora": 16, "quantize": Quantization.INT8}),
    "experts": Case("qwen3_moe", "loose", {"batch": 1, "gpus": 2, "ep": 2}),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_total_is_within_a_tenth_of_the_measured_peak(case):
    predicted = predict(case)
    measured = max(in_processes(measure, case, predicted, ranks=predicted.job.gpus))
    assert predicted.peak_bytes == pytest.approx(measured, rel=0.1)
