"""The report's answer: what holds the peak, what to change, and that each thing which it offers works when pasted."""

import dataclasses
import re
import shlex

import pytest

from recut.dumps.load import load
from recut.dumps.write import save
from recut.offline.replan import replan
from recut.offline.summary import summarise
from recut.offline.views.advice import advise
from recut.offline.views.choices import Choices, OtherPlan, budget_for
from recut.options import ReplayTransport, parse_options
from recut.partitioner.planner import Planner
from recut.quantities import show_peak
from tests.offline.support import GOLDEN, answer, recut
from tests.offline.views.support import OVER_BUDGET, RELEASED, advice, assert_each_row_is_what_its_options_give, pasted

QWEN = """
import torch, transformers

def build():
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(vocab_size=32768, num_hidden_layers=2, use_cache=False, **sizes)
    tokens = torch.randint(32768, (4, 1024))
    return transformers.Qwen3ForCausalLM(config).to(torch.bfloat16), {"input_ids": tokens, "labels": tokens}
"""
TRACED_WITH = ("--hardware", "h100", "--budget", "500MiB", "--option", "rewrites=none")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A dump whose budget fails. The logits are 4 * 1024 * 32768 BF16 numbers, or 256 MiB."""
    folder = tmp_path_factory.mktemp("qwen")
    (folder / "qwen_job.py").write_text(QWEN)
    recut("trace", f"{folder / 'qwen_job.py'}:build", *TRACED_WITH, "-o", folder / "dumps", status=1)
    (path,) = (folder / "dumps").iterdir()
    return path


def changed(folder, dump, **options):
    return save(replan(load(dump), options), folder)


def test_every_budget_and_policy_gives_its_row_when_pasted(visit):
    assert_each_row_is_what_its_options_give(visit(GOLDEN), GOLDEN)


def test_the_lowest_peak_is_one_figure_everywhere_and_works_as_a_budget(visit):
    """It is 66,052 bytes, or 64.504 KiB, and the dump's own error says 64.5 KiB."""
    page, shown = visit(OVER_BUDGET), recut("inspect", OVER_BUDGET).stdout
    assert set(re.findall(r"64\.5\d* KiB", page.text_content("header") + page.text_content("main") + shown)) == {
        "64.51 KiB"
    }
    assert answer("plan", OVER_BUDGET, "--budget", "64.51 KiB")["fits"]
    assert not answer("plan", OVER_BUDGET, "--budget", "64.5 KiB", status=1)["fits"]


def test_a_budget_is_never_rounded_below_its_peak():
    edges = [1024**power * count + off for power in range(6) for count in (1, 7, 1000, 1023) for off in (-1, 0, 1)]
    hundredths = [2**30 * count // 100 + off for count in range(100, 1500) for off in (0, 1)]
    for size in filter(None, edges + hundredths):
        assert size <= parse_options({"budget": budget_for(size)}).budget <= 1.01 * size, size
    assert [show_peak(size) for size in (12 << 30, (12 << 30) + 1, 999)] == ["12 GiB", "12.01 GiB", "999 bytes"]


def test_a_budget_that_just_fails_does_not_read_as_equal_to_its_peak(visit, tmp_path):
    page = visit(changed(tmp_path, OVER_BUDGET, budget=66_051))
    assert page.text_content("#verdict") == "This step does not fit in 64.50 KiB. It needs a budget of 64.51 KiB."


@pytest.mark.parametrize("dump", RELEASED, ids=lambda path: path.stem)
def test_the_holders_add_up_to_the_peak(dump):
    found = answer("inspect", dump)
    assert sum(holder["bytes"] for holder in found["holders"]) == found["peak_bytes"]


@pytest.mark.parametrize("transport", ReplayTransport)
def test_the_lowest_peak_does_not_depend_on_the_budgets_that_were_planned_before(transport):
    dump = load(GOLDEN)
    lowest = replan(dump, {"budget": "min", "replay_transport": transport.value})
    planner = Planner(dump.graph, dump.sizes)
    for other in ReplayTransport:
        planner.best(dataclasses.replace(lowest.options, budget=30 << 10, replay_transport=other))
    assert planner.best(lowest.options).timed.peak_bytes == lowest.plan.peak_bytes


def test_an_option_that_stands_in_the_way_is_the_first_thing_to_change(visit, tmp_path):
    path = changed(tmp_path, GOLDEN, budget="22KiB", replay_transport="never")
    title, keywords = next(iter(advice(visit(path)).items()))
    assert title == "Let backward repeat collectives"
    assert replan(load(path), pasted(keywords)).plan.peak_bytes <= 22 * 1024


@pytest.mark.parametrize(
    ("peak_bytes", "title"), [(100, "Use a policy in place of the budget"), (65_000, "Go lower with a policy")]
)
def test_a_policy_that_peaks_below_the_lowest_budget_is_pointed_out(peak_bytes, title):
    dump = load(OVER_BUDGET)  # its budget is 100 bytes
    floor = OtherPlan("64.51KiB", {"budget": "64.51KiB"}, 66_052, 0.5)
    choices = Choices(1000, floor, [OtherPlan("chunk", {"policy": "chunk"}, peak_bytes, 0.6)], [floor], [])
    (found,) = [it for it in advise(dump, summarise(dump), choices, print) if it.options == 'policy="chunk"']
    assert found.title.startswith(title)


def test_a_language_model_that_does_not_fit_is_explained_on_the_first_screen(visit, qwen):
    page = visit(qwen)
    assert page.text_content("#verdict").startswith("This step does not fit in 500 MiB.")
    assert page.text_content("#cause").startswith("The model returns 256 MiB beside its loss.")
    holders = [" ".join(text.split()) for text in page.locator("#holders .holder").all_text_contents()]
    assert "Logits in lm_head Linear 256 MiB" in holders[:3]
    assert "bfloat16[4, 1024, 32768]" in page.inner_text("#holders")
    for section in ("#holders", "#advice"):
        assert page.locator(section).evaluate("it => it.getBoundingClientRect().bottom") < 900
    page.fill("#search", "logits")
    assert page.locator("#tensors td:first-child span").all_text_contents()[0] in page.inner_text("#holders")
    assert re.search(r"^logits +256 MiB +1 +lm_head", recut("inspect", qwen).stdout, re.MULTILINE)


def test_the_advice_taken_whole_fits(visit, qwen, tmp_path):
    changes = advice(visit(qwen))
    assert pasted(changes["Allow every rewrite"]) == {"rewrites": "auto"}
    for flag, pattern in (("--batch", r"^Use a microbatch of (\d+)"), ("--seq", r"^Use sequences of (\d+) tokens")):
        assert answer("plan", qwen, flag, re.search(pattern, "\n".join(changes), re.MULTILINE)[1])["fits"]
    title, keywords = next(iter(changes.items()))
    assert pasted(keywords) == {"outputs": ["loss"]} and f"Set {keywords}." in load(qwen).error
    (batch,) = re.fullmatch(r"Return only the loss, and use a microbatch of (\d+)", title).groups()
    job = f"{qwen.parent.parent / 'qwen_job.py'}:build"
    recut("trace", job, *TRACED_WITH, "--outputs", "loss", "-o", tmp_path, status=1)
    assert answer("plan", tmp_path, "--batch", batch)["fits"]


@pytest.mark.parametrize("flag", ["", "--budget", "--option"])
@pytest.mark.parametrize(
    "keywords",
    [
        'budget="30KiB"',
        'budget="22KiB", replay_transport="if_cheaper"',
        'policy="selected_blocks", blocks=[0, 1]',
        'policy="modules", modules=["*.router", "*.experts"]',
    ],
)
def test_a_copied_row_works_after_the_command_with_or_without_quotes(flag, keywords):
    expected = replan(load(GOLDEN), pasted(keywords)).plan
    for words in (shlex.split(keywords), [keywords]):
        found = answer("plan", GOLDEN, *flag.split(), *words)
        assert (found["peak_bytes"], found["replay_ns"]) == (expected.peak_bytes, expected.replay_ns)
