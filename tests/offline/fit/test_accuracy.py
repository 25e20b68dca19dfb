"""The total that `recut fit` predicts, against the allocator's peak over a whole run with the line that it prints."""

import pytest

from tests.distributed.ranks import in_processes

pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")
from benchmarks.fit import Case, measure, predict
from recut.offline.fit.job import Quantization

LORA = {"lora": 16}
ALONE = [Case("llama", "tight", LORA | {"quantize": Quantization.NF4}), Case("llama", "stock", {"reference": "self"})]
PAIRED = [Case("qwen3_moe", "loose", {"batch": 1, "gpus": 2, "ep": 2})]


def measured(cases, predictions):
    return list(map(measure, cases, predictions))


@pytest.mark.parametrize(("cases", "ranks"), [(ALONE, 1), (PAIRED, 2)], ids=["alone", "paired"])
def test_the_total_is_within_a_tenth_of_the_measured_peak(cases, ranks):
    predictions = list(map(predict, cases))
    peaks = map(max, zip(*in_processes(measured, cases, predictions, ranks=ranks), strict=True))
    assert [predicted.peak_bytes for predicted in predictions] == pytest.approx(list(peaks), rel=0.1)
