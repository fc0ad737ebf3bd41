import base64
import io
import re
from itertools import combinations

import numpy as np
import pytest
import tiny
from leaderboard.stores import put, put_on, rewritten, set_info, small_set
from PIL import Image

from apt_bench.benchmark.severity import at_severity
from apt_bench.benchmark.sharing.releases import newest_release
from apt_bench.benchmark.workspace import Workspace
from apt_bench.leaderboard.api import Leaderboard
from apt_bench.photos.pixels import decode_png, encode_png

ODD_NAME = "<img src=x onerror=\"document.title='ran'\">"
LONG_NAME = "transformers:facebook/data2vec-vision-base-ft1k"


def photos_in(html):
    encoded = re.findall(r"data:image/webp;base64,([^\"]+)", html.partition('id="gallery"')[2])
    return [np.array(Image.open(io.BytesIO(base64.b64decode(each)))) for each in encoded]


def test_only_licensed_photos_are_shown_and_only_web_links(workspace, store, tmp_path, cli):
    changes = [
        {"license": None, "author": "private-author"},
        {"license": "© All Rights Reserved"},
        {"page": "javascript:alert(1)", "license": "CC0 file:///licence.txt"},
        {},  # skipped, so it holds no edit
        {},
    ]
    edits = rewritten(tiny.image_set(workspace.set_folder("edits"), 5), lambda index, row: changes[index])
    put_on(store, "net", edits, 1)

    def site(*flags):
        assert cli("leaderboard", "--format", "html", "--out", tmp_path / "site", *flags).status == 0
        (page,) = (tmp_path / "site").iterdir()
        return page.read_text("utf-8")

    assert len(photos_in(site("--unlicensed-photos"))) == 8
    html, rows = site(), list(edits)
    expected = [decode_png(png) for index in (2, 4) for png in (rows[index].original, rows[index].image)]
    assert np.array_equal(photos_in(html), expected)
    assert "private-author" not in html
    links = set(re.findall(r'<a href="([^#][^"]*)"', html))
    assert links == {"https://example.org/4", "https://creativecommons.org/licenses/by/2.0/"}
    assert len(photos_in(site("--gallery", 1))) == 2
    assert "data:image" not in site("--gallery", 0)


@pytest.mark.parametrize(
    ("licence", "shown"),
    [
        *((text, True) for text in ("CC BY-SA 4.0", "cc-by-2.0", "CC0", "Public Domain", "Apache-2.0")),
        *((text, False) for text in ("© 2024 Acme", "internal use only", "MIT lab only", "3", "CC BY-ND")),
    ],
)
def test_only_an_open_licence_puts_a_photo_on_the_site(workspace, store, cli, licence, shown):
    edits = rewritten(tiny.image_set(workspace.set_folder("edits"), 1), lambda *_: {"license": licence})
    put_on(store, "net", edits, 1)
    assert bool(photos_in(cli("leaderboard", "--format", "html").out)) == shown


def test_a_set_with_the_same_name_lends_no_photos(workspace, store, cli):
    tiny.image_set(workspace.set_folder("edits"), 2)
    put(store, "net", set_info("edits"), 1)
    run = cli("leaderboard", "--format", "html")
    assert photos_in(run.out) == []
    assert "not in the workspace" in run.err


def test_the_released_site_explains_itself_and_hides_the_builders_errors(cli):
    html = cli("leaderboard", "--released", "--format", "html").out
    assert "Could not download" not in html and "--fid-weights" not in html
    assert "From the bundled sample" in html
    assert "<dt>LPIPS</dt>" in html.partition('id="sets"')[2]
    for text in (
        f"apt-bench download {newest_release()}",
        "apt-bench leaderboard --check",
        "@software{apt-bench,",
    ):
        assert text in re.sub("</?span>", "", html)


def test_the_first_screen_says_if_the_leader_is_not_independent(workspace, store, cli):
    edits = small_set(workspace.set_folder("edits"), 5)
    caution = "The leader is not independent"
    put_on(store, "resnet18.a1_in1k", edits, 3)
    assert caution in cli("leaderboard", "--format", "html").out.partition("</header>")[0]
    put_on(store, "net", edits, 4)
    assert caution not in cli("leaderboard", "--format", "html").out


def test_the_gallery_opens_on_a_clear_example(workspace, store, cli):
    def change(index):
        return {"license": "CC0", "local_distance": [0.1, 0.1, 0.9, 0.1, 0.1][index]}

    edits = small_set(workspace.set_folder("edits"), 5, change=change).flag({"photo-1": "melted"})
    put_on(store, "net", edits, [1, 0, 0, 0, 0], [1, 1, 1, 0, 1])
    assert re.findall(r'data-class="(\w+)"', cli("leaderboard", "--format", "html").out) == [
        "eel",
        "ant",
        "dog",
        "cat",
    ]


BY_RANK = [LONG_NAME, "resnet18.a1_in1k", "resnet50.b1k_in1k", ODD_NAME]
PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A panel set of 24 photos, and a set for one source."""
    workspace = Workspace(tmp_path_factory.mktemp("site"))

    def change(index):
        flat = [np.full((8, 8, 3), level + index, np.uint8) for level in (20, 220)]
        return {"license": "CC0", "original": encode_png(flat[0]), "image": encode_png(flat[1])}

    for name, sources in (("panel", ["source", "swin"]), ("single", ["swin"])):
        edits = small_set(workspace.set_folder(name), 24, sources, change, seed=len(name))
        rights = dict(zip(BY_RANK, (20, 18, 16, 2), strict=True)) | {"source": 0, "vgg16": 23}
        for who, right in rights.items():
            put_on(workspace.store, who, edits, right, weaker=[24, 24, right, right])
    return Leaderboard.load(workspace).save(workspace.root / "site", "html").as_uri()


@pytest.fixture
def visit(browser, site):
    """Fails the test if a page asks for anything beyond itself, or reports an error."""
    pages, trouble = [], []

    def open_page(address=site, **options):
        page = browser.new_page(**options)
        page.on("request", lambda r: r.url.startswith((site, "data:")) or trouble.append(r.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.goto(address)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        assert page.title() == "apt-bench leaderboard"
        page.close()
    assert trouble == []


def shown(page, selector=".model"):
    return page.locator(f".ranking:visible .rows tr:visible {selector}").all_inner_texts()


def split(page):
    return int(page.locator(".compare:visible").get_attribute("aria-valuenow"))


@pytest.mark.parametrize("options", [{}, PHONE])
def test_the_first_screen_says_what_this_is(visit, options):
    page = visit(**options)
    for selector in (".intro", ".opening", ".facts"):
        box = page.locator(selector).bounding_box()
        assert box["y"] + box["height"] <= page.viewport_size["height"]
    assert "Higher is better" in page.inner_text(".facts")
    assert page.inner_text("#leader").startswith(f"{LONG_NAME}, with 90.0%. It is tied with resnet18")
    assert page.inner_text("#trust").startswith("On 24 photos")


def test_sorting_and_filtering_by_keyboard(visit):
    def tab_to(selector):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"{selector} cannot be reached")

    page = visit()
    assert shown(page) == [*BY_RANK, "vgg16", "source"]
    tab_to("#filter")
    page.keyboard.type("ResNet 50")
    assert (shown(page), shown(page, ".rank"), shown(page, ".ties")) == (
        ["resnet50.b1k_in1k"],
        ["3="],
        ["2 not shown"],
    )
    assert [page.locator(f".ranking:visible {plot}:visible").count() for plot in (".bar", ".curve")] == [1, 1]
    page.fill("#filter", "absent")
    assert page.locator(".empty:visible").count() == 1
    page.fill("#filter", "")
    tab_to("#independent")
    page.keyboard.press("Space")
    assert page.inner_text("#count") == "Showing 3 of 6"
    assert (shown(page, ".rank"), shown(page, ".ties")) == (["1=", "2=", "3"], ["2", "1", ""])
    page.keyboard.press("Space")
    assert shown(page, ".ties")[:4] == ["2–3", "1, 3", "1–2", ""]

    tab_to("th:nth-child(6) button")
    page.keyboard.press("Enter")
    assert page.inner_text("[aria-sort=descending] span") == "Success"
    assert shown(page) == [*BY_RANK[::-1], "source", "vgg16"]
    tab_to(".compare")
    page.keyboard.press("End")
    assert split(page) == 100


def test_a_view_can_be_linked(visit):
    page = visit()
    page.select_option("#choice", "single")
    page.fill("#filter", "resnet")
    page.click(".ranking:visible th:has-text('Success') button")
    linked = visit(page.url)
    assert linked.inner_text(".ranking:visible > h3") == "Edits made against swin (set single)"
    assert shown(linked) == shown(page) == ["resnet50.b1k_in1k", "resnet18.a1_in1k"]


def test_the_order_carries_over_to_another_ranking(visit):
    page = visit()
    page.click(".ranking:visible th:has-text('Success') button")
    page.select_option("#choice", "single")
    for view in (page, visit(page.url)):
        assert view.inner_text(".ranking:visible [aria-sort=descending] span") == "Success"
        assert [name for name in shown(view) if name in BY_RANK] == BY_RANK[::-1]
    page.click(".ranking:visible th:has-text('Success') button")
    page.select_option("#choice", "panel")
    assert shown(page)[:4] == BY_RANK


def test_the_plots_and_the_heat_map_show_the_figures_and_nothing_overlaps(visit):
    def boxes(selector):
        return page.locator(f".ranking:visible {selector}").evaluate_all(
            "all => all.map(one => one.getBoundingClientRect().toJSON())"
        )

    page = visit()
    widths = [
        bar["width"] / track["width"] for bar, track in zip(boxes(".track b"), boxes(".track"), strict=True)
    ]
    assert widths == pytest.approx([0.4 + 0.6 * right / 24 for right in (20, 18, 16, 2, 23, 0)], abs=0.005)
    assert (
        page.locator(".ranking:visible .curve small").first.inner_text().split() == ["100"] * 3 + ["83"] * 3
    )
    for a, b in combinations(boxes(":is(.curve, .bar)"), 2):
        assert a["bottom"] <= b["top"] + 0.1 or a["right"] <= b["left"] + 0.1
    colours = page.locator(".heat td:nth-child(2)").evaluate_all(
        "cells => cells.slice(0, 4).map(cell => getComputedStyle(cell).backgroundColor)"
    )
    opacities = [float(re.findall(r"[\d.]+", colour)[3]) for colour in colours]
    assert opacities == sorted(set(opacities))


def test_the_gallery_steps_through_severities_with_every_answer(visit):
    page = visit()
    slider = page.locator(".compare:visible")

    def picture():
        return np.array(Image.open(io.BytesIO(slider.screenshot())).convert("RGB")).astype(int)

    def answers():
        return page.locator(".answers:visible tbody tr:first-child > :visible").all_inner_texts()

    slider.click(position={"x": slider.bounding_box()["width"] / 10, "y": 100})
    assert split(page) == 10
    original, edit = picture()[150, 10], picture()[150, 300]
    assert (edit - original == 200).all()
    assert answers() == [LONG_NAME, "dog", "eel"]
    page.check(".gallery:visible [value='2']")
    assert picture()[150, 300] == pytest.approx(at_severity(original, edit, 2), abs=1)
    assert answers() == [LONG_NAME, "dog", "dog"]

    for key, tagged in (("Home", [False, True]), ("End", [True, False])):
        slider.press(key)
        corners = picture()[12:26, 14:50], picture()[12:26, -40:-14]
        assert [np.ptp(corner) > 50 for corner in corners] == tagged
    page.click(".thumbnails:visible button:nth-child(2)")
    assert page.inner_text(".example:visible strong") == "ant"


def test_on_a_phone_scrolling_leaves_the_divider_alone(visit):
    def swipe(across, down):
        slider.scroll_into_view_if_needed()
        box = slider.bounding_box()
        x, y = box["x"] + box["width"] / 5, box["y"] + box["height"] / 2
        for step, kind in enumerate(["touchStart", *["touchMove"] * 5]):
            point = {"x": x + across * step / 5, "y": y + down * step / 5}
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function("() => window.lifted-- > 0 || (window.lifted = 0)")

    page = visit(**PHONE)
    slider, session = page.locator(".compare:visible"), page.context.new_cdp_session(page)
    page.evaluate("() => { window.lifted = 0; addEventListener('touchend', () => window.lifted++) }")
    swipe(0.6 * slider.bounding_box()["width"], 4)
    assert split(page) == 80
    swipe(12, -90)
    assert split(page) == 80


def test_on_a_phone_no_column_is_cut_and_the_rank_stays(visit):
    page = visit(**PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    for box in page.locator(".scroll:visible").all():
        for offset in (0, 130, 9999):
            cells = box.evaluate(
                """(box, offset) => {
                    box.scrollTo(offset, 0);
                    const left = box.getBoundingClientRect().left + 1;
                    return [...box.querySelectorAll("thead th")].map((cell) => cell.getBoundingClientRect())
                        .map((r) => [r.left - left, r.right - left, box.clientWidth]);
                }""",
                offset,
            )
            assert cells[0][0] == pytest.approx(0, abs=1)
            assert not any(left + 2 < width < right - 2 for left, right, width in cells)
    score = page.locator(".ranking:visible .rows td:nth-child(3)").first
    page.locator(".ranking:visible .scroll").evaluate("box => box.scrollTo(0, 0)")
    assert score.bounding_box()["x"] + score.bounding_box()["width"] <= 375
    heights = page.locator("button:visible, select:visible, nav a").evaluate_all(
        "all => all.map(one => one.getBoundingClientRect().height)"
    )
    assert min(heights) >= 43.9


def test_on_a_phone_the_commands_are_whole_and_copy_as_lines(browser, cli):
    page = browser.new_page(**PHONE)
    page.set_content(cli("leaderboard", "--released", "--format", "html").out)
    assert set(page.locator("pre").evaluate_all("all => all.map(p => p.scrollWidth - p.clientWidth)")) == {0}
    assert page.locator("pre span").evaluate_all(
        "all => all.every(word => word.getClientRects().length == 1)"
    )
    page.locator("#submit pre").last.select_text()
    lines = page.evaluate("getSelection().toString()").splitlines()
    page.close()
    assert [line.split()[:2] for line in lines] == [
        ["apt-bench", "eval"],
        *[["apt-bench", "leaderboard"]] * 2,
    ]


def test_every_ranking_and_photo_is_there_without_scripts(visit):
    page = visit(java_script_enabled=False)
    assert [page.locator(f"{part}:visible").count() for part in (".ranking", ".example")] == [2, 16]
