import json

import pytest
from study.panels import ODD, content_of

from apt_bench import Study
from apt_bench.study.key import REAL

PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}


@pytest.fixture
def visit(browser):
    """Fails the test if a page asks for anything beyond itself, or reports an error."""
    contexts, trouble = [], []

    def open_page(path, context=None, **options):
        contexts.append(context or browser.new_context(**options))
        page, own = contexts[-1].new_page(), (path.as_uri(), "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(own) or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert trouble == []


def on_screen(page):
    """The question, the image's address and the options, as a participant meets them."""
    return page.evaluate(
        """() => [document.forms[0].hidden ? null : document.forms[0].className,
                  document.querySelector('#subject img').src,
                  [...document.querySelectorAll('#options span')].map(span => span.textContent)]"""
    )


def download(page, button, folder):
    with page.expect_download() as saved:
        page.get_by_role("button", name=button).click()
    saved.value.save_as(folder / saved.value.suggested_filename)
    return folder / saved.value.suggested_filename


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def take_part(page, study, number, choose):
    """Real photos get 5 and the right label, edits 2 and none; edits keep their class. Returns the order."""
    content, plan = content_of(study.pages[number]), study.key.pages[number]
    items = [*content["singles"], *content["pairs"]]
    versions = [*plan.singles, *(pair.shown for pair in plan.pairs)]
    behind = {content["images"][item["image"]]: v for item, v in zip(items, versions, strict=True)}
    order = []
    while len(order) < len(items) + len(plan.singles):
        question, image, options = on_screen(page)
        if question is None:
            press(page, "Enter")
            continue
        version = behind[image]
        real = version.condition == REAL
        wanted = {
            "realism": "Strongly agree" if real else "Disagree",
            "label": study.key.photos[version.photo].label if real else "None of these",
            "preserved": "No" if real else "Yes",
        }[question]
        choose(options.index(wanted), wanted)
        order.append((question, version))
    return order


def test_from_export_through_the_browser_to_the_table(sets, visit, tmp_path, cli):
    assert cli("study", "export", sets[0].folder, "--out", tmp_path / "study").status == 0
    study = Study.open(tmp_path / "study")
    page, orders = visit(study.pages[0]), []

    def by_keyboard(place, text):
        press(page, f"{'n' if text == 'None of these' else place + 1} Enter")

    for _ in range(2):
        orders.append(take_part(page, study, 0, by_keyboard))
        assert page.locator("#end").is_visible()
        saved = download(page, "Start for another person", study.answers_folder)
    assert download(page, "answers again", tmp_path).read_text() == saved.read_text()
    assert sorted(orders[0]) == sorted(orders[1]) and orders[0] != orders[1]
    assert [question for question, _ in orders[0]] == ["realism"] * 4 + ["label"] * 4 + ["preserved"] * 5

    page = visit(study.pages[2], **PHONE)

    def by_touch(place, text):
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.locator("#options label").nth(place).tap()
        page.locator("#next").tap()

    take_part(page, study, 2, by_touch)
    assert page.locator("#end li").first.inner_text() == f"Photo by {ODD} 0, CC BY 2.0"
    assert page.title() == "Image study"
    saved = download(page, "Save my answers", study.answers_folder)
    assert set(json.loads(saved.read_text())) == {"format_version", "study", "page", "participant", "answers"}

    figures = json.loads(cli("study", "report", tmp_path / "study", "--format", "json").out)
    assert (figures["participants_by_page"], figures["unfinished"]) == ([2, 0, 1, 0], 0)
    assert [row["estimate"]["value"] for row in (*figures["realism"], *figures["label"])] == [5, 2, 1, 0]
    assert figures["majorities"][0]["preserved"]["value"] == 1


def test_progress_outlives_a_reload_and_a_second_tab(study, visit, tmp_path):
    page = visit(study.pages[0])
    assert not page.locator("#repeat").is_visible() and not page.locator("#end").is_visible()
    press(page, "Enter Enter Enter")
    assert "image 1 of" in page.inner_text("#position")
    press(page, "ArrowDown ArrowDown Enter")
    early, before = download(page, "Save answers so far", tmp_path).read_text(), on_screen(page)
    assert list(json.loads(early)["answers"]["realism"].values()) == [2]
    (tmp_path / "early.json").write_text(early)
    page.reload()
    assert on_screen(page) == before

    press(visit(study.pages[0], page.context), "3 Enter")
    page.get_by_text("image 3 of").wait_for()
    later = download(page, "Save answers so far", tmp_path)
    figures = study.report([later, tmp_path / "early.json"]).figures
    assert (figures.unfinished, sum(row.answers for row in figures.realism)) == (1, 2)
    assert visit(study.pages[1], page.context).locator("#repeat").is_visible()


def test_a_browser_without_storage_says_so_and_goes_on(study, visit):
    page = visit(study.pages[0])
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full') } }")
    press(page, "Enter Enter 1 Enter")
    assert page.locator("#forgetful").is_visible() and "image 2 of" in page.inner_text("#position")


def test_all_of_imagenet_can_be_searched(visit, tmp_path):
    study = Study.export("sample", tmp_path, photos=4, choices=1000)
    page = visit(study.pages[0])
    press(page, "Enter Enter 1 Enter 1 Enter Enter Tab")
    page.keyboard.type("Goldfi")
    options = page.locator("#options label:not([hidden]) span").all_inner_texts()
    assert options == ["goldfinch, Carduelis carduelis", "goldfish, Carassius auratus", "None of these"]
    press(page, "Tab Space Enter")
    (answer,) = json.loads(download(page, "Save answers so far", tmp_path).read_text())["answers"][
        "label"
    ].values()
    assert study.key.offered(0)[answer] == options[0]
