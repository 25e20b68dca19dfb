"""The page in a real browser, and the DOT export in Graphviz. Each is skipped where its program is not on PATH."""

import dataclasses
import hashlib
import itertools
import json
import re
import subprocess
from xml.etree import ElementTree

import pytest

from recut.dumps.dump import make_dump
from recut.dumps.load import load
from recut.dumps.write import save
from recut.ir.hardware import PROFILES
from recut.offline.tensors import tensor_rows
from recut.offline.views.dataflow import COLOURS
from recut.offline.views.text import printable
from recut.options import Options
from recut.quantities import show_peak
from tests.offline.support import GOLDEN, MARKUP, answer, edited, mark_up, recut, refusal
from tests.offline.views.support import OVER_BUDGET, RELEASED, assert_each_row_is_what_its_options_give, program
from tests.partitioner.test_hiding import on_gpu
from tests.support import ROOT

SAVED = {tensor["name"] for tensor in json.loads(GOLDEN.read_text())["plan"]["saved"]}
NAMES = "#tensors td:first-child span"
BOXES = "shapes => shapes.map(shape => shape.getBoundingClientRect().toJSON())"
LABELS = """Chart.getChart("frontier").$datalabels._labels.filter(label => label.$layout._visible)
    .map(label => ({...label.$layout._box._rect, text: label.model().lines}))"""


def drawn(page, chart):
    """Each visible dataset's label, and its points with the pixels at which Chart.js put them."""
    return page.evaluate(
        """id => {
            const chart = Chart.getChart(id);
            return chart.getSortedVisibleDatasetMetas().map(meta => [meta.label, meta.data.map((shape, at) =>
                ({...chart.data.datasets[meta.index].data[at], left: shape.x, top: shape.y}))]);
        }""",
        chart,
    )


def test_the_charts_show_the_plan(visit):
    page = visit(GOLDEN)
    assert page.text_content("#peak") == "27.17 KiB"
    bars = [bar for _, points in drawn(page, "timeline") for bar in points if "kind" in bar]
    assert min(bars, key=lambda bar: bar["top"])["tip"][0].startswith("27.17 KiB")
    assert {bar["kind"] for bar in bars} == {"forward", "replay", "backward"}
    page.check("#show-policies")
    datasets = dict(drawn(page, "frontier"))
    place = {point["name"]: point for point in datasets["policies"]}
    rows = {row["name"]: row for row in answer("plan", GOLDEN, "--compare")["comparison"]}
    for a, b in itertools.permutations(["none", "per_block", "chunk", "moe_expert"], 2):
        assert rows[a]["peak_bytes"] > rows[b]["peak_bytes"] or place[a]["left"] <= place[b]["left"]
        assert rows[a]["step_ns"] > rows[b]["step_ns"] or place[a]["top"] >= place[b]["top"]
    assert sum(name.startswith("budgets") for name in datasets) == 2
    page.uncheck("#show-policies")
    assert "policies" not in dict(drawn(page, "frontier"))


@pytest.mark.parametrize("width", [1400, 320])
@pytest.mark.parametrize("dump", RELEASED, ids=lambda path: path.stem)
def test_a_released_dump_opens_with_a_readable_frontier_and_graphs_in_view(visit, dump, width):
    page = visit(dump, width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    plans = [point for name, some in drawn(page, "frontier") if name.startswith(("budgets", "this")) for point in some]
    area = page.evaluate("Chart.getChart('frontier').chartArea")
    for side, extent, least in (("left", "width", 0.2), ("top", "height", 0.1)):
        assert max(it[side] for it in plans) - min(it[side] for it in plans) > least * area[extent]
    for label in page.evaluate(LABELS):
        assert area["left"] <= label["x"] <= area["right"] - label["w"], label
        assert area["top"] <= label["y"] <= area["bottom"] - label["h"], label
    for block in range(page.locator("#block option").count()):
        page.select_option("#block", index=block)
        (pane,), nodes = (page.locator(it).evaluate_all(BOXES) for it in ("#graph-pane", ".node rect"))
        seen = [it for it in nodes if pane["left"] <= it["left"] and it["right"] <= pane["right"]]
        assert sum(pane["top"] <= it["top"] and it["bottom"] <= pane["bottom"] for it in seen) >= min(3, len(nodes))


def test_the_table_is_searched_by_hand_or_from_a_blocks_graph(visit):
    page = visit(GOLDEN)
    names = page.locator(NAMES)
    assert {row.name for row in tensor_rows(load(GOLDEN)).values()} < set(names.all_text_contents())
    page.fill("#search", "ROUTE  saved blocks.0")
    assert "getitem_1" in names.all_text_contents() and set(names.all_text_contents()) < SAVED
    for query in ("nothing like it", "[z-a]", "(\\ {9}"):
        page.fill("#search", query)
        assert page.text_content("#count").startswith("0 of")
    page.select_option("#block", "blocks.1")
    node = page.locator(".node[data-name=tanh_1]")
    node.click()
    assert names.first.text_content() == "tanh_1"
    fill = "rgb({}, {}, {})".format(*bytes.fromhex(COLOURS["saved"][1:]))
    assert node.locator("rect").evaluate("box => getComputedStyle(box).fill") == fill


@pytest.mark.parametrize(
    ("glob", "modules"),
    [
        ("*.router", {"blocks.0.router", "blocks.1.router"}),
        ("blocks.?.exp*", {"blocks.0.experts", "blocks.1.experts"}),
        ("blocks.[!0].router", {"blocks.1.router"}),
        ("blocks.{1-3,7}.router", {"blocks.1.router"}),
    ],
)
def test_a_glob_finds_the_same_tensors_in_the_page_and_in_inspect(visit, glob, modules):
    expected = {row.name for row in tensor_rows(load(GOLDEN)).values() if row.module in modules}
    page = visit(GOLDEN)
    page.fill("#search", glob)
    of_forward = {row.name for row in tensor_rows(load(GOLDEN)).values()}
    assert of_forward.intersection(page.locator(NAMES).all_text_contents()) == expected
    assert {row["name"] for row in answer("inspect", GOLDEN, glob)["tensors"]} == expected


def test_the_table_sorts_both_ways(visit):
    page, rows = visit(GOLDEN), {row.name: row for row in tensor_rows(load(GOLDEN)).values()}

    def column(field):
        return [getattr(rows[name], field) for name in page.locator(NAMES).all_text_contents() if name in rows]

    assert column("bytes") == sorted(column("bytes"), reverse=True)
    for field, order in [("bytes", "ascending"), ("decision", "ascending"), ("decision", "descending")]:
        page.click(f"th[data-key={field}] button")
        assert column(field) == sorted(column(field), reverse=order == "descending")
        assert page.locator("th[aria-sort]").get_attribute("aria-sort") == order


def test_everything_works_by_keyboard(visit):
    page = visit(OVER_BUDGET)

    def tab_to(selector):
        for _ in range(100):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return page.locator(":focus")
        pytest.fail(f"Tab never reaches {selector}")

    tab_to("#plans .copy[aria-label*=budget]").press("Enter")
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == 'budget="64.51KiB"'
    frontier = tab_to("#frontier")
    assert page.text_content("#frontier-readout").startswith("this plan peak 64.51 KiB")
    frontier.press("End")
    assert "64.51 KiB" not in page.text_content("#frontier-readout") != ""
    timeline = tab_to("#timeline")
    assert page.text_content("#timeline-readout").startswith("64.51 KiB")
    timeline.press("Home")
    assert "in the forward" in page.text_content("#timeline-readout")
    tab_to(".node").press("ArrowDown")
    page.keyboard.press("Enter")
    assert page.locator(NAMES).first.text_content() == page.locator(".node").nth(1).get_attribute("data-name")
    tab_to("th[data-key=name] button").press("Space")
    assert page.get_attribute("th[data-key=name]", "aria-sort") == "ascending"


def test_a_node_shows_its_reason_and_source_within_the_window(visit):
    page = visit(GOLDEN, 1280)
    page.select_option("#block", "blocks.0")
    page.locator("#graph-pane").evaluate("pane => scrollBy(0, pane.getBoundingClientRect().top - innerHeight + 300)")
    page.locator(".node").first.click()
    assert re.search(r" is (saved|replayed|freed): \w.*model.py:", page.text_content("#graph-readout"), re.DOTALL)
    assert page.locator("#graph-readout").evaluate("it => it.getBoundingClientRect().bottom <= innerHeight")


def test_the_controls_match_the_content_after_going_back(visit):
    page = visit(GOLDEN)
    count, nodes = page.text_content("#count"), page.locator(".node title").all_text_contents()
    page.fill("#search", "router")
    page.select_option("#block", index=1)
    page.goto("about:blank")
    visit(GOLDEN, goes_back=True)
    assert (page.input_value("#search") == "") == (page.text_content("#count") == count)
    is_first = page.locator("#block").evaluate("select => select.selectedIndex === 0")
    assert is_first == (page.locator(".node title").all_text_contents() == nodes)


def test_a_narrow_table_shows_each_name_with_its_reason(visit):
    cells = visit(GOLDEN, 375).locator("#tensors tr:first-child td").evaluate_all(BOXES)
    assert all(cell["left"] >= 0 and cell["right"] <= 375 for cell in cells)


def test_a_dumps_text_stays_text_in_the_page(visit, tmp_path):
    scripts = visit(GOLDEN).evaluate("document.scripts.length")
    page = visit(edited(tmp_path, mark_up))
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, scripts]
    places = ("#error", "#cause", "#holders .module", "#holders li li", "#tensors td span", "#tensors td small")
    for selector in (*places, "#block option", ".node title"):
        assert any(MARKUP in text for text in page.locator(selector).all_text_contents()), selector
    page.press("#timeline", "Home")
    assert MARKUP in page.text_content("#timeline-readout")


def test_a_drawing_points_downwards_and_no_two_nodes_overlap(visit):
    page = visit(GOLDEN)
    titles = page.locator("#block option").all_text_contents()
    assert set(titles) == {"blocks.0", "blocks.1", "outside the blocks"}
    for title in titles:
        page.select_option("#block", title)
        edges = page.locator(".edge").evaluate_all("edges => edges.map(edge => [...edge.points].map(it => it.y))")
        assert edges and all(heights[0] < heights[-1] for heights in edges)
        for a, b in itertools.combinations(page.locator(".node rect").evaluate_all(BOXES), 2):
            assert abs(a["x"] - b["x"]) >= a["width"] or abs(a["y"] - b["y"]) >= a["height"]


def test_the_bundled_libraries_are_the_pinned_ones_and_the_page_has_their_licences(report_of):
    vendor = ROOT / "recut" / "offline" / "views" / "vendor"
    pinned = dict(re.findall(r"^\| `(\S+)` \|.*`(\w{64})` \|$", (vendor / "README.md").read_text(), re.MULTILINE))
    assert pinned == {it.name: hashlib.sha256(it.read_bytes()).hexdigest() for it in vendor.glob("*.js")} != {}
    assert report_of(GOLDEN).read_text("utf-8").count("Permission is hereby granted") == 4


def drawn_by_graphviz(dump, folder):
    """Each node's fill and lines of text."""
    recut("report", dump, "-o", folder / "plan.dot")
    result = subprocess.run([program("dot"), "-Tsvg", folder / "plan.dot"], capture_output=True, check=True)
    nodes = ElementTree.fromstring(result.stdout).iterfind(".//{*}g[@class='node']")
    return [(node.find(".//{*}path").get("fill"), [t.text for t in node.iterfind(".//{*}text")]) for node in nodes]


def test_dot_colours_by_decision(tmp_path):
    assert {lines[0] for fill, lines in drawn_by_graphviz(GOLDEN, tmp_path) if fill == COLOURS["saved"]} == SAVED


def test_a_dumps_text_stays_text_in_dot(tmp_path):
    names = [lines[0] for _, lines in drawn_by_graphviz(edited(tmp_path, mark_up), tmp_path)]
    assert sorted(names) == sorted(printable(MARKUP) + row.name for row in tensor_rows(load(GOLDEN)).values())


def test_an_output_of_no_known_format_is_left_alone(tmp_path):
    path = edited(tmp_path, lambda document: None)
    assert "names no format" in refusal("report", path, "-o", path)
    assert load(path) == load(GOLDEN)


def test_the_clocks_show_when_each_link_is_busy_and_what_the_host_holds(visit, tmp_path):
    hardware = dataclasses.replace(PROFILES["h100"], matmul_fp32_flops=1e12)
    dump = make_dump(on_gpu(4, transport=True), Options(budget=30 << 20, hardware=hardware, offload=1 << 30))
    assert dump.plan.host_bytes
    page = visit(save(dump, tmp_path))
    lanes = dict(drawn(page, "clocks"))
    assert list(lanes) == ["host memory", "compute", "interconnect", "host link"]
    highest = min(lanes["host memory"], key=lambda point: point["top"])
    assert highest["tip"] == [f"{show_peak(dump.plan.host_bytes)} on the host"]
    copying_ms = sum(stop - start for start, stop in (bar["x"] for bar in lanes["host link"]))
    assert copying_ms == pytest.approx(2e3 * dump.plan.host_bytes / hardware.host_bytes_per_s, rel=0.01)
    assert_each_row_is_what_its_options_give(page, save(dump, tmp_path))
