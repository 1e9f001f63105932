"""The page in Chromium."""

import shutil
import sys

import pytest
from environments import run
from reports import HOSTILE, make_run, sample

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("browser")]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "These tests need chromium on the PATH. `make programs` installs it."
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def open_report(browser, tmp_path):
    """Every page must load nothing but itself, and raise no error."""
    page, address, faults = browser.new_page(), (tmp_path / "page.html").as_uri(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message))
    page.on("request", lambda request: request.url == address or faults.append(request))

    def load(*folders):
        # In a process, as Playwright's event loop has this thread.
        run(sys.executable, "-m", "miles_core", "report", *folders, "--report-output", "page.html")
        page.goto(address)
        return page

    yield load
    page.close()
    assert faults == []


def chart(page, metric):
    return page.locator(f'figure[data-metric="{metric}"]')


def test_runs_are_overlaid_and_their_episodes_marked(open_report, tmp_path, model):
    timings = ["step", "rollout", "train", "reward", "overhead", "publish"]
    speeds = ["perf/rollout_tokens_per_second", "perf/train_tokens_per_second", "perf/train_mfu"]
    drawn = [*speeds, *(f"perf/{name}_seconds" for name in timings), "rollout/reward/brief", "rollout/staleness_max"]
    drawn += ["train/train_rollout_logprob_max_diff", "rollout/response_len/mean", "eval/sums", "train/of_a_plugin"]

    def metrics(rewards):
        rows = [{"rollout/reward_mean": reward, **dict.fromkeys(drawn, step)} for step, reward in enumerate(rewards, 1)]
        return [{"step": step, **row} for step, row in enumerate(rows, 1)] + [{"step": 1, "perf/startup_seconds": 9}]

    episodes = [
        sample(("early", 1, 0)),
        sample(("old ", 1, 0), ("tool ", 0, 1), ("new ", 1, 2), ("given", 1, -1), step=3),
        sample(("another", 1, 2), step=3, episode=1),
    ]
    make_run(tmp_path / "one", model, metrics([0.25, 0.75, 0.5]), episodes, {"optim": {"lr": 1}})
    make_run(tmp_path / "two", "/gone", metrics([0.125, 0.625]), episodes[:1], {"optim": {"lr": 2}})
    page = open_report("one", "two")

    assert "0.25 → 0.5" in page.locator("#summary tbody tr").first.inner_text()
    assert [metric for metric in drawn if not chart(page, metric).is_visible()] == []
    assert "Starting 9 s" in page.locator(".spent").first.inner_text()
    lines = chart(page, "rollout/reward_mean").locator("polyline")
    one, two = lines.evaluate_all("lines => lines.map(line => [...line.points].map(point => point.y))")
    assert two[0] > one[0] > one[2] > two[1] > one[1]
    plot = chart(page, "rollout/reward_mean").locator("svg")
    plot.hover(position={"x": 0.7 * plot.bounding_box()["width"], "y": 60})
    assert chart(page, "rollout/reward_mean").locator(".tip").inner_text() == "0.75 one, step 2\n0.625 two, step 2"
    page.get_by_label("two", exact=True).uncheck()
    assert lines.count() == 1
    assert page.locator("#settings > .card td:first-child").all_inner_texts() == ["model.path", "optim.lr"]

    spans = page.locator(".episode").first.locator(".response span")
    assert spans.evaluate_all("spans => spans.map(span => [span.textContent, span.title])") == [
        ["old ", "4 tokens, weights v0, 2 steps stale"],
        ["tool ", "5 tokens, not trained on"],
        ["new ", "4 tokens, weights v2"],
        ["given", "5 tokens, from the data"],
    ]
    assert len(set(spans.evaluate_all("spans => spans.map(span => getComputedStyle(span).background)"))) == 4
    page.fill("#search", "ANOTH")
    assert page.locator(".response").all_inner_texts() == ["another"]
    page.fill("#search", "")
    page.select_option("#step", "1")
    assert page.locator(".response").all_inner_texts() == ["early"]
    page.select_option("#run", "two")
    assert page.locator(".episode .bar i").get_attribute("title") == "5 tokens, weights v0"
    assert "two: The model's tokenizer.json was not found" in page.locator("#summary").inner_text()


def test_hostile_text_stays_text_and_odd_runs_draw(open_report, tmp_path, model):
    fields = {"label": HOSTILE, "status": HOSTILE, "reward_terms": {HOSTILE: 1, "b": 2}, "prompt": HOSTILE}
    values = {"train/grad_norm": [1, float("nan")], "train/lost": [float("inf")] * 2, "rollout/reward_mean": [-3, -3]}
    values |= {f"eval/{HOSTILE}": [1, 2], "__proto__": [1, 2], "constructor": [1e-30, 1e30]}
    metrics = [{"step": step + 1, **{name: pair[step] for name, pair in values.items()}} for step in (0, 1)]
    episodes = [sample((HOSTILE + "\x1b\u202e", 1, 0), **fields)]
    name = "<img src=x onerror=alert(1)>"
    make_run(tmp_path / name, model, metrics, episodes, {HOSTILE: HOSTILE})
    make_run(tmp_path / "bare", HOSTILE, metrics, [episodes[0] | {"response": HOSTILE + "\ud800"}])
    make_run(tmp_path / "starting", model)
    page = open_report(name, "bare", "starting")

    assert page.locator(".response").inner_text() == HOSTILE + r"\u001b\u202e"
    assert page.locator(".prompt").inner_text() == "<s>" + HOSTILE
    assert page.title().startswith(name)
    assert "not a finite number at 1 step, first at step 2" in chart(page, "train/grad_norm").inner_text()
    assert "starting: No step has finished yet." in page.locator("#summary").inner_text()
    assert page.locator("img").count() == 0
    page.select_option("#run", "bare")
    assert page.locator(".response").inner_text() == HOSTILE + r"\ud800"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.evaluate("window.hacked") is None
    assert open_report("starting").locator("section").count() == 2
