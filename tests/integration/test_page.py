"""The HTML report in headless Chromium, with no network."""

import html
import json
import re
import shutil

import pytest

from oddities import HOSTILE_NAME, with_leaked_scores, with_stored_report
from programs import DEMO_DECODER, DEMO_ENCODER, call_fuse
from tools import run_offline

LIGHT, DARK = 1, 0

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")


def evaluate(page, expression, *, scheme=LIGHT, width=1200):
    """The value of a JavaScript expression, in which $$ lists the elements that match a selector."""
    probe = page.with_name("probe.html")
    script = f"const $$ = (selector) => [...document.querySelectorAll(selector)]; const answer = {expression};"
    answer = "document.body.replaceChildren(JSON.stringify(answer))"
    probe.write_text(page.read_text().replace("</body>", f"<script>{script}{answer}</script></body>"))
    flags = [f"--window-size={width},900", f"--blink-settings=preferredColorScheme={scheme}"]
    profile = f"--user-data-dir={page.with_name('profile')}"
    dom = run_offline("chromium", "--headless", "--no-sandbox", "--disable-gpu", profile, *flags, "--dump-dom", probe)
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


@pytest.fixture
def page_of(tmp_path):
    def render(*arguments):
        call_fuse(*arguments, "--report", tmp_path / "report.html")
        return tmp_path / "report.html"

    return render


def test_the_page_has_every_part_and_loads_nothing(page_of):
    page = page_of(DEMO_ENCODER, "--dry-run", "--verify")
    sections, loaded = evaluate(page, "[$$('section').map(s => s.id), $$('[src], [href], link').length]")
    assert {"grid", "blocks", "operators", "padding", "assumptions", "verification"} <= set(sections)
    assert loaded == 0 and "url(" not in page.read_text()


@pytest.mark.parametrize("model", [DEMO_DECODER, DEMO_ENCODER], ids=lambda path: path.stem)
def test_no_box_overlaps_another_and_each_holds_its_label(page_of, model):
    boxes, spills = evaluate(
        page_of(model, "--dry-run"),
        """[$$('details[open] .node rect').map(box => box.getBoundingClientRect()),
            $$('details[open] text').filter(text => text.getBBox().width > text.previousSibling.getBBox().width)]""",
    )

    def overlap(a, b):
        return a["left"] < b["right"] and b["left"] < a["right"] and a["top"] < b["bottom"] and b["top"] < a["bottom"]

    assert len(boxes) > 10 and spills == []
    assert not any(overlap(a, b) for index, a in enumerate(boxes) for b in boxes[:index])


def test_light_and_dark(page_of):
    page = page_of(DEMO_DECODER, "--dry-run")
    greens = "['color', 'backgroundColor'].map(key => +getComputedStyle(document.body)[key].split(',')[1])"
    ink, paper = evaluate(page, greens, scheme=LIGHT)
    assert ink < 64 and paper > 192
    ink, paper = evaluate(page, greens, scheme=DARK)
    assert ink > 192 and paper < 64


@pytest.mark.parametrize("width", [1200, 500])
def test_eighty_layers_stay_readable(tmp_path, page_of, width):
    call_fuse(DEMO_DECODER, "--dry-run", "--report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    report["blocks"] *= 40
    widths, overflow = evaluate(
        page_of("inspect", with_stored_report(tmp_path, json.dumps(report))),
        "[$$('td.cell').map(cell => cell.offsetWidth), document.documentElement.scrollWidth - innerWidth]",
        width=width,
    )
    assert len(widths) == 80 * 3 and min(widths) >= 16
    assert overflow <= 0


def test_the_slider_shows_the_work_saved(page_of):
    move = "(slider.value = 80, slider.dispatchEvent(new Event('input')), [share.value, saved.value])"
    share, saved = evaluate(page_of(DEMO_ENCODER, "--dry-run"), move)
    assert share == "80" and 70 <= int(saved) <= 80


def test_a_declined_node_is_marked_and_its_name_stays_text(tmp_path, page_of):
    title, elements, marked = evaluate(
        page_of(with_leaked_scores(tmp_path, HOSTILE_NAME), "--dry-run"),
        "[document.title, $$('img').length, $$('.node.declined title').map(title => title.textContent)]",
    )
    assert (title, elements) == ("onnx-fuse report", 0)
    assert marked[0].startswith(HOSTILE_NAME.partition("\x1b")[0])
