"""Every view of a dump whose graph offers rewrites."""

import dataclasses

import pytest

from recut.dumps.dump import make_dump
from recut.dumps.write import save
from recut.options import Options
from recut.partitioner.planner import make_plan
from tests.offline.support import GOLDEN, MARKUP, answer, recut
from tests.offline.views.support import advice, assert_each_row_is_what_its_options_give
from tests.partitioner.alternatives import with_narrow_alternatives


def offering(form="narrowed", reason="there are no experts"):
    """Three blocks that each offer tile_loss, and a tile_rows of the same ops that is far slower."""
    graph, offers = with_narrow_alternatives(rewrite="tile_loss"), []
    slower = with_narrow_alternatives(rewrite="tile_rows", flops=10**11)
    for some in (graph.alternatives, slower.alternatives):
        offers += [dataclasses.replace(it, path=f"blocks.{at}", form=form, tiles=4) for at, it in enumerate(some)]
    return dataclasses.replace(graph, alternatives=tuple(offers), declined=(("expert_gradient", "", reason),))


GRAPH = offering()
TIGHT = Options(budget=make_plan(GRAPH, Options()).peak_bytes * 4 // 5)


@pytest.fixture(scope="module")
def taken(tmp_path_factory):
    return save(make_dump(GRAPH, TIGHT), tmp_path_factory.mktemp("taken"))


def test_inspect_and_the_report_have_one_line_for_each_rewrite(visit, taken):
    lines = [
        "tile_loss in blocks.{0-2} is taken: narrowed, in 4 tiles",
        "tile_rows in blocks.{0-2} is not taken: tile_loss rewrites the same ops",
        "expert_gradient does not apply: there are no experts",
    ]
    assert visit(taken).locator("#rewrites li").all_text_contents()[:3] == [f"{line}." for line in lines]
    shown = [" ".join(line.split()) for line in recut("inspect", taken).stdout.splitlines()]
    assert f"Rewrite {lines[0]}" in shown
    assert "tile_rows blocks.{0-2} not taken tile_loss rewrites the same ops" in shown
    assert "expert_gradient - does not apply there are no experts" in shown


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--policy none", "there is no budget"),
        ("--budget 1TiB", "the plan is better without it"),
        ("--option rewrites=none", "the rewrites option leaves it out"),
    ],
)
def test_a_rewrite_that_is_offered_and_not_taken_says_why(taken, arguments, reason):
    group = answer("plan", taken, *arguments.split())["rewrites"][0]
    assert list(group.values()) == ["blocks.{0-2}", 3, "tile_loss", "not taken", reason]


def test_a_dump_with_no_rewrites_says_how_to_get_them(visit):
    assert {group["status"] for group in answer("inspect", GOLDEN)["rewrites"]} == {"not looked for"}
    assert "This dump holds no rewrites" in recut("plan", GOLDEN, "--budget", "30KiB").stdout
    assert "Make a new dump under a budget" in advice(visit(GOLDEN))


def test_diff_shows_a_change_in_rewrites(taken, tmp_path):
    recut("plan", taken, "--option", "rewrites=none", "-o", tmp_path)
    shown = [" ".join(line.split()) for line in recut("diff", taken, tmp_path, status=1).stdout.splitlines()]
    assert 'rewrites "auto" []' in shown
    assert "rewrites taken tile_loss in blocks.{0-2} (narrowed, in 4 tiles) none" in shown


def test_the_frontier_takes_rewrites_and_starts_where_the_lowest_budget_does(visit, taken):
    page = visit(taken)
    assert_each_row_is_what_its_options_give(page, taken)
    assert "with tile_loss" in page.locator("#plans small").all_text_contents()
    lowest = page.evaluate("[data.frontier.curves[0].points[0].x, data.frontier.unit]")
    assert lowest == [answer("plan", taken, "--budget", "min")["peak_bytes"] / 2**20, "MiB"]


def test_a_rewrites_own_tensors_are_in_every_view(visit, taken, tmp_path):
    page = visit(taken)
    page.fill("#search", "small? saved")
    assert set(page.locator("#tensors td:first-child span").all_text_contents()) == {"small0", "small1", "small2"}
    assert page.locator(".node.saved[data-name^=small]").count() == 1
    recut("report", taken, "-o", tmp_path / "plan.dot")
    assert "small1" in (tmp_path / "plan.dot").read_text()
    found = answer("inspect", taken)
    assert sum(holder["bytes"] for holder in found["holders"]) == found["peak_bytes"]


def test_a_rewrites_text_stays_text(visit, tmp_path):
    path = save(make_dump(offering(MARKUP, MARKUP), TIGHT), tmp_path)
    page = visit(path)
    assert sum(MARKUP in line for line in page.locator("#rewrites li").all_text_contents()) == 2
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
    assert "\x1b" not in recut("inspect", path).stdout


def test_a_rewrite_that_no_view_knows_is_shown(tmp_path):
    dump = make_dump(GRAPH, TIGHT)
    offers = tuple(dataclasses.replace(it, rewrite=f"new_{it.rewrite}") for it in GRAPH.alternatives)
    rewrites = tuple((f"new_{name}", *rest) for name, *rest in dump.plan.rewrites)
    plan, graph = dataclasses.replace(dump.plan, rewrites=rewrites), dataclasses.replace(GRAPH, alternatives=offers)
    shown = recut("inspect", save(dataclasses.replace(dump, plan=plan, graph=graph), tmp_path)).stdout
    assert "new_tile_loss in blocks.{0-2} is taken" in shown and "new_tile_loss rewrites the same ops" in shown


def test_a_failed_budget_is_dumped_with_the_plan_that_its_error_describes():
    dump, lowest = (make_dump(GRAPH, Options(budget=budget)) for budget in (1000, "min"))
    assert dump.plan == lowest.plan and f"({dump.plan.peak_bytes} bytes), in {dump.plan.peak_place}." in dump.error
    assert make_plan(GRAPH, Options(budget=dump.plan.peak_bytes)).peak_bytes == dump.plan.peak_bytes
