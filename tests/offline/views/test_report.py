"""The page in a real browser, and the DOT export in Graphviz. Each is skipped where its program is not on PATH."""

import itertools
import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from recut.dumps.load import load
from recut.offline.tensors import tensor_rows
from recut.offline.views.dataflow import COLOURS, NODE_HEIGHT, NODE_WIDTH, drawings
from recut.offline.views.text import printable
from tests.offline.support import GOLDEN, MARKUP, answer, edited, mark_up, recut, refusal

SAVED = {tensor["name"] for tensor in json.loads(GOLDEN.read_text())["plan"]["saved"]}


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed")


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a dump's report, which must load nothing else and log no error."""
    page, events = browser.new_page(viewport={"width": 1400, "height": 900}), []
    for kind in ("pageerror", "console"):
        page.on(kind, lambda event: events.append(str(event)))
    page.on("request", lambda request: events.append(request.url))

    def open_report(dump):
        recut("report", dump, "-o", tmp_path / "plan.html")
        page.goto((tmp_path / "plan.html").as_uri())
        return page

    yield open_report
    page.close()
    assert events == [(tmp_path / "plan.html").as_uri()]


def test_the_charts_show_the_plan(visit):
    page = visit(GOLDEN)
    assert page.text_content("#peak") == "27.17 KiB"
    bars = page.locator("#timeline rect").evaluate_all(
        "bars => bars.map(bar => [bar.getBoundingClientRect().top, bar.classList[0], bar.textContent])"
    )
    assert min(bars)[2].startswith("27.17 KiB") and {kind for _, kind, _ in bars} == {"forward", "replay", "backward"}
    dots = {dot.text_content().partition(":")[0]: dot.bounding_box() for dot in page.locator("#frontier circle").all()}
    place = {name: box for names, box in dots.items() for name in names.split(" = ")}
    rows = {row["name"]: row for row in answer("plan", GOLDEN, "--compare")["comparison"]}
    for a, b in itertools.permutations(["none", "per_block", "chunk", "moe_expert"], 2):
        assert rows[a]["peak_bytes"] > rows[b]["peak_bytes"] or place[a]["x"] <= place[b]["x"]
        assert rows[a]["step_ns"] > rows[b]["step_ns"] or place[a]["y"] >= place[b]["y"]
    assert page.locator("#frontier .curve").count() == 2
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_table_is_searched_by_hand_or_from_a_blocks_graph(visit):
    page = visit(GOLDEN)
    names = page.locator("#tensors td:first-child span")
    assert names.count() == len(tensor_rows(load(GOLDEN)))
    page.fill("#search", "ROUTE  saved blocks.0")
    assert "getitem_1" in names.all_text_contents() and set(names.all_text_contents()) < SAVED
    page.fill("#search", "nothing like it")
    assert page.text_content("#count").startswith("0 of")
    page.select_option("#block", "blocks.1")
    assert page.locator("#graphs svg:visible").count() == 1
    node = page.locator(".node[data-name=tanh_1]:visible")
    node.click()
    assert names.first.text_content() == "tanh_1"
    fill = "rgb({}, {}, {})".format(*bytes.fromhex(COLOURS["saved"][1:]))
    assert node.locator("rect").evaluate("box => getComputedStyle(box).fill") == fill


def test_a_dumps_text_stays_text_in_the_page(visit, tmp_path):
    page = visit(edited(tmp_path, mark_up))
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]
    for selector in ("#error", "#tensors td:first-child small", "#block option", ".node title", "#timeline title"):
        assert any(MARKUP in text for text in page.locator(selector).all_text_contents()), selector


def test_a_drawing_points_downwards_and_no_two_nodes_overlap():
    dump = load(GOLDEN)
    drawn, more = drawings(dump, tensor_rows(dump))
    assert ({drawing.title for drawing in drawn}, more) == ({"blocks.0", "blocks.1", "outside the blocks"}, 0)
    for drawing in drawn:
        assert all(edge[0][1] < edge[-1][1] for edge in drawing.edges)
        for (_, x, y), (_, other_x, other_y) in itertools.combinations(drawing.nodes, 2):
            assert abs(x - other_x) >= NODE_WIDTH or abs(y - other_y) >= NODE_HEIGHT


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
