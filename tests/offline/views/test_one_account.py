"""The error, the command and the page describe one plan, with collectives, offload and captured blocks too."""

import dataclasses
import re

import pytest

import recut as library
from recut.dumps.dump import make_dump
from recut.dumps.load import load
from recut.dumps.write import save
from recut.ir.hardware import PROFILES
from recut.offline.replan import replan
from recut.options import Options, parse_options
from recut.quantities import show_bytes
from tests.offline.support import GOLDEN, answer, recut
from tests.offline.views.support import advice, pasted
from tests.partitioner.test_hiding import on_gpu
from tests.support import TINY, routed

SMALL = dataclasses.replace(TINY, blocks=2)


def captured(budget, **options):
    model, batch = routed(SMALL)
    library.apply(model, budget=budget, rewrites="none", **options)
    for _ in range(2):
        model(*batch).backward()


@pytest.fixture(scope="module")
def refused(tmp_path_factory):
    """A dump of each kind, whose budget fails."""
    folder = tmp_path_factory.mktemp("refused")
    with pytest.raises(library.BudgetError):
        captured(1000, dump=folder)
    (recorded,) = folder.iterdir()
    offloading = Options(budget=1000, hardware=PROFILES["h100"], offload=1 << 30)
    return {
        "captured": recorded,
        "collectives": save(replan(load(GOLDEN), {"budget": 1000}), folder),
        "offload": save(make_dump(on_gpu(4, transport=True), offloading), folder),
    }


@pytest.mark.parametrize("kind", ["captured", "collectives", "offload"])
def test_every_view_gives_the_errors_peak_place_and_holders(visit, refused, kind):
    error, found, page = load(refused[kind]).error, answer("inspect", refused[kind]), visit(refused[kind])
    peak, place = re.match(r".* the lowest peak is (.*) \(.*, in (.*)\.\n", error).groups()
    assert page.text_content("#verdict").endswith(f"a budget of {peak}.")
    assert found["peak_place"] == place and page.text_content("#cause").endswith(f"{place}.")
    assert f" in {place}" in page.evaluate("data.memory.columns[data.memory.peak].tip[0]")
    largest = next(iter(found["held_at_peak"]))
    size = sum(holder["bytes"] for holder in found["holders"] if holder["kind"] == largest)
    assert f"It holds {show_bytes(size)} of {largest}" in error
    assert recut("inspect", refused[kind]).stdout.startswith(error)


@pytest.mark.parametrize("kind", ["captured", "collectives", "offload"])
def test_a_share_lists_its_own_tensors_under_the_modules_that_inspect_gives(visit, refused, kind):
    found, page = answer("inspect", refused[kind]), visit(refused[kind])
    number, share = next((number, it) for number, it in enumerate(found["holders"], 1) if it["tensors"])
    page.click(f".module[data-share='{number}']")
    names, modules = (page.locator(f"#tensors td:nth-child({at}) span").all_text_contents() for at in (1, 4))
    assert len(names) == share["tensors"]
    assert {(it["name"], it["module"] or "(root)") for it in share["largest"]} <= set(zip(names, modules, strict=True))
    page.fill("#search", "peak")
    assert found["largest_at_peak"][0]["name"] in page.locator("#tensors td:first-child span").all_text_contents()


def test_the_budget_that_a_page_gives_for_captured_blocks_holds_their_first_step(visit, refused):
    budget = pasted(advice(visit(refused["captured"]))["Raise the budget"])["budget"]
    assert parse_options({"budget": budget}).budget >= answer("inspect", refused["captured"])["minimum_bytes"]
    captured(budget)


def test_each_replayed_tensor_has_a_reason_of_its_own():
    dump = replan(load(GOLDEN), {"budget": "min"})
    reasons = {tensor.name: tensor.reason for tensor in dump.plan.replayed}
    ops = {op.name: op for op in dump.graph.ops}
    readers = {name: match[1] for name, why in reasons.items() if (match := re.match(r"(\S+) is replayed from", why))}
    assert readers and any(why.startswith("a save would hold") for why in reasons.values())
    for name, reader in readers.items():
        assert name in {dump.graph.values[value].name for value in ops[reader].inputs}
