"""The fine-tuning benchmark's variants compute the same step, and its flags choose what they say."""

import dataclasses

import pytest
import torch.distributed as dist

from benchmarks.finetune import __main__ as command
from benchmarks.finetune import measures
from benchmarks.finetune.jobs import IGNORED, JOBS, NARROW, build_batch, build_model
from benchmarks.finetune.variants import PEERS, recut_options
from tests.support import worst_error

pytest.importorskip("peft")


def tiny(model):
    """Returns a narrow job. Qwen3.5 needs four layers to have both kinds of attention."""
    return dataclasses.replace(JOBS[model], **NARROW, layers=4 if model == "qwen3_5_moe" else 2)


@pytest.mark.slow
@pytest.mark.parametrize("model", JOBS)
def test_each_peer_gives_the_gradients_of_no_recompute(model):
    plain = measures.build_run(tiny(model), "none")
    plain.step()
    assert all(weight.grad.any() for weight in plain.model.parameters() if weight.requires_grad)
    for peer in PEERS:
        run = measures.build_run(tiny(model), peer)
        run.step()
        assert worst_error(run.model, plain.model) < 1e-3, peer


@pytest.mark.slow
def test_only_the_end_of_a_sequence_is_labelled():
    job = tiny("qwen3_moe")
    assert (build_batch(job, build_model(job))["labels"] != IGNORED).tolist() == [[False] * 12 + [True] * 4]


@pytest.mark.slow
def test_each_step_is_measured_at_its_own_length():
    graphs, steps = measures.train_on_lengths(tiny("llama"), "none", [9, 5, 7])
    assert (graphs, [step.tokens for step in steps]) == (0, [9, 5, 7])


@pytest.mark.slow
def test_a_refused_variant_keeps_its_row(capsys, monkeypatch):
    monkeypatch.setattr(measures, "_in_fresh_process", lambda function, *args: function(*args))
    measures.start_up(tiny("llama"), ["recut=plenty", "checkpointing"])
    plain, refused, stock = capsys.readouterr().out.splitlines()[-3:]
    assert plain.startswith("| none |") and plain.endswith("| 0.00 |")
    assert refused.startswith("| recut=plenty | refused |") and stock.startswith("| checkpointing |")


@pytest.mark.slow
def test_host_time_is_a_ratio_to_no_recompute_even_if_that_is_not_asked_for(capsys, tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        measures.host_time(tiny("llama"), ["checkpointing"], rounds=2)
    finally:
        dist.destroy_process_group()
    plain, stock = capsys.readouterr().out.splitlines()[-2:]
    assert plain.startswith("| none |") and plain.endswith("| 1.00 ± 0.00 | 0 |")
    assert stock.startswith("| checkpointing |")


def test_both_orders_have_each_length_once():
    rising, shuffled = (measures.new_lengths(16, 50, order) for order in ("rising", "shuffled"))
    assert rising == list(range(16, 66)) == sorted(shuffled) != shuffled


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("recut=min", {"budget": "min"}),
        ("recut=80MiB", {"budget": "80MiB"}),
        ("recut=sized", {"budget": JOBS["llama"].budget}),
        ("uncaptured=per_block", {"policy": "per_block", "capture": False}),
    ],
)
def test_a_variant_names_its_options(variant, options):
    assert recut_options(variant, JOBS["llama"]) == {"outputs": ["loss"], **options}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--variants", "recut"], "unknown variant 'recut'"),
        (["--shape", '{"depth": 2}'], "depth"),
        (["--steps", "9"], "at least 10 --steps"),
    ],
)
def test_a_wrong_flag_is_refused_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.parse(arguments)
    assert message in capsys.readouterr().err
