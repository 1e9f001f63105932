"""The page in Chromium."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random
from statistics import fmean

import pytest
from real_runs import BLUE, GREEN, RED, RealRuns
from reports import HOSTILE, add_images, make_run, rows_of, sample
from runs import read_rows, write_rows

from miles_core.cli.main import main

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("browser")]
REWARD, FRESH_GAP = "rollout/reward_mean", "train/train_rollout_logprob_max_diff"
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def real(tmp_path_factory, model, prompts):
    return RealRuns(tmp_path_factory.mktemp("runs"), model, prompts)


@pytest.fixture(scope="module")
def browser(real):
    """The runs come first, as Playwright's event loop then has this thread."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "These tests need chromium on the PATH. `make programs` installs it."
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def open_report(browser, tmp_path):
    """Every page must load nothing but itself, and raise no error."""
    address, faults = (tmp_path / "page.html").as_uri(), []

    def load(*folders, **device):
        with ThreadPoolExecutor() as thread:
            assert thread.submit(main, ["report", *map(str, folders), "--report-output", "page.html"]).result() == 0
        page = pages.enter_context(browser.new_page(**device))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message))
        page.on("request", lambda request: request.url == address or faults.append(request))
        page.goto(address)
        return page

    with ExitStack() as pages:
        yield load
    assert faults == []


def texts(within, selector):
    return [text.strip() for text in within.locator(selector).all_inner_texts()]


def reading(figure):
    return figure.locator(".readout").inner_text()


def table_of(page, metric):
    chart(page, metric).get_by_role("button", name="Table").click()
    rows = [tuple(map(float, row.split())) for row in texts(page, "dialog tbody tr")]
    page.keyboard.press("Escape")
    page.locator("dialog").wait_for(state="detached")
    return rows


def assert_colours(within, *expected):
    """It goes by the pixels that the browser decoded."""
    script = """images => Promise.all(images.map(async (image) => {
        await image.decode();
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        canvas.drawImage(image, 0, 0, 1, 1);
        return [...canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)];
    }))"""
    assert within.locator("img:visible").evaluate_all(script) == [pytest.approx(own, abs=8) for own in expected]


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

    assert "Too few steps to tell\n0.25 → 0.5" in page.locator(f'[data-change="{REWARD}"]').first.inner_text()
    assert [metric for metric in drawn if not chart(page, metric).is_visible()] == []
    assert "Starting 9 s" in page.locator(".spent").first.inner_text()
    lines = chart(page, REWARD).locator("polyline")
    one, two = lines.evaluate_all("lines => lines.map(line => [...line.points].map(point => point.y))")
    assert two[0] > one[0] > one[2] > two[1] > one[1]
    plot = chart(page, REWARD).locator("svg")
    plot.hover(position={"x": 0.7 * plot.bounding_box()["width"], "y": 60})
    assert chart(page, REWARD).locator(".readout").inner_text() == "0.75 step 2, one\n0.625 step 2, two"
    assert texts(page, "#differences td:first-child") == ["model.path", "optim.lr"]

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
    assert "The model's tokenizer.json was not found" in page.locator(".run").last.inner_text()


def test_hostile_text_stays_text_and_odd_runs_draw(open_report, tmp_path, model):
    fields = {"label": HOSTILE, "status": HOSTILE, "reward_terms": {HOSTILE: 1, "b": 2}, "prompt": HOSTILE}
    values = {"train/grad_norm": [1, float("nan")], "train/lost": [float("inf")] * 2, "rollout/reward_mean": [-3, -3]}
    values |= {f"eval/{HOSTILE}": [1, 2], "__proto__": [1, 2], "constructor": [1e-30, 1e30]}
    metrics = [{"step": step + 1, **{name: pair[step] for name, pair in values.items()}} for step in (0, 1)]
    said = dict.fromkeys(("role", "name", "content", "reasoning_content"), HOSTILE)
    fields["messages"] = [said | {"tool_calls": [{"function": {"name": HOSTILE, "arguments": {}}}]}]
    episodes = [sample((HOSTILE + "\x1b\u202e", 1, 0), **fields)]
    name = "<img src=x onerror=alert(1)>"
    make_run(tmp_path / name, model, metrics, episodes, {HOSTILE: HOSTILE})
    make_run(tmp_path / "bare", HOSTILE, metrics, [episodes[0] | {"response": HOSTILE + "\ud800"}])
    make_run(tmp_path / "starting", model)
    write_rows(tmp_path / name / "warnings.jsonl", [{"step": 0, "message": HOSTILE}])
    add_images(tmp_path / name, 1, [(HOSTILE, "red", None, HOSTILE)]).with_name("0.png").unlink()
    page = open_report(name, "bare", "starting")

    assert page.locator(".response").inner_text() == HOSTILE + r"\u001b\u202e"
    assert page.locator(".prompt").all_text_contents() == [HOSTILE, "<s>" + HOSTILE]
    assert page.locator(".turn pre").all_text_contents() == [HOSTILE, HOSTILE, HOSTILE + "({})"]
    assert page.locator(".warnings li").all_text_contents() == [f"Before step 1 ended: {HOSTILE}"]
    assert page.title().startswith(name)
    assert "Not a finite number at 1 step, first at step 2" in chart(page, "train/grad_norm").inner_text()
    assert "No step has finished yet." in page.locator(".run").last.inner_text()
    assert page.locator("img").count() == 0
    page.select_option("#run", "bare")
    assert page.locator(".response").inner_text() == HOSTILE + r"\ud800"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.evaluate("window.hacked") is None
    assert open_report("starting").locator("section").count() == 2


def test_a_resumed_run(open_report, real):
    run = real.resumed
    page, rewards = open_report(run.folder), run.column(REWARD)
    assert "resumed after step 3" in page.locator(".run").inner_text()
    assert chart(page, REWARD).locator(".resume").count() == 1
    assert table_of(page, REWARD) == [(step, pytest.approx(own, rel=1e-8)) for step, own in enumerate(rewards, 1)]
    _, finding, means, windows = page.locator(f'[data-change="{REWARD}"]').inner_text().splitlines()
    assert (finding, windows) == ("Too few steps to tell", "steps 1\u20133 → steps 7\u20139")
    shown = [float(mean) for mean in means.split(" → ")]
    assert shown == pytest.approx([fmean(rewards[:3]), fmean(rewards[6:])], abs=1e-3)
    # The first process had warned after step 5, which the resume undid.
    (warning,) = (own for own in texts(page, ".warnings li") if "cut off" in own)
    assert warning.startswith("After step 8: Most replies are cut off")

    assert "32 of the 48 episodes of step 9, from 4 of 6 groups" in page.locator("#scope").inner_text()
    assert sorted(texts(page, ".rank")) == ["best of the step", "worst of the step"]
    page.select_option("#set", "Evaluation on sums")
    logged = read_rows(run.folder / "evals" / "step-000009.jsonl")
    assert texts(page, ".reward") == [f"reward {line['reward']:g}" for line in logged]
    assert texts(page, ".prompt") == [line["prompt"] for line in logged]


def test_a_multi_turn_run(open_report, real):
    page = open_report(real.chat.folder)
    for source in ("Training", "Evaluation on sums"):
        page.select_option("#set", source)
        group = page.locator(".group").first
        episode = group.locator(".episode").first
        assert texts(group, '[data-role="user"] pre')[0].startswith("What is ")
        assert texts(episode, ".turn b") == ["assistant", "tool", "assistant", "tool", "assistant"]
        call, result, wrong, _, answer = texts(episode, ".turn pre")
        assert (call, result, wrong, answer) == ('double({"n": 21})', "42", 'double({"m": 21})', "It is 42.")
        assert [own.locator(".flag").count() for own in episode.locator(".turn").all()] == [0, 0, 0, 1, 0]
    page.select_option("#set", "Training")
    assert not episode.locator(".response").is_visible()
    page.fill("#search", "[tool]42")
    assert "[tool]42" in texts(episode, ".response .masked:visible")[0]


def test_a_rows_worked_example_is_shown_in_the_prompt_and_not_in_the_episode(open_report, real):
    page = open_report(real.worked.folder)
    for shown in ("Training", "Evaluation on own"):
        page.select_option("#set", shown)
        group = page.locator(".group").first
        assert "Twice 21?" in group.locator("> div").first.inner_text()
        assert "Twice" not in group.locator(".episode").first.inner_text()
    # Only the run adds the tool's schema.
    assert "Double it." in read_rows(real.worked.folder / "evals/step-000001.jsonl")[0]["prompt"]


def test_a_run_of_a_vision_model(open_report, real):
    page = open_report(real.vision.folder)
    for shown in ("Training", "Evaluation on own"):
        page.select_option("#set", shown)
        assert_colours(prompt := page.locator(".group .prompt").first, RED, GREEN)
        assert "Which?" in prompt.inner_text()
        assert "<image>" not in prompt.inner_text()


def test_an_image_run(open_report, real, tmp_path):
    page = open_report(real.images.folder)
    group = page.locator(".group").first
    head, episode = group.locator("> div").first, group.locator(".episode").first
    assert_colours(head, RED)
    assert_colours(episode.locator('[data-role="tool"]').first, GREEN)
    assert "is missing from the run folder" in episode.locator(".absent").inner_text()
    for fold in (head, episode):
        fold.locator("summary").click()
    assert_colours(head.locator(".prompt"), RED)
    assert_colours(episode.locator(".response"), GREEN)
    assert "What is" not in head.inner_text()
    assert "[tool]42" not in episode.locator(".response").text_content()
    image = head.locator("img").first
    assert image.bounding_box()["width"] == 144
    image.click()
    assert image.bounding_box()["width"] == 384

    page.select_option("#set", "Evaluation on sums")
    parts = group.locator(".prompt").evaluate("own => [...own.childNodes].map(node => node.data ?? node.className)")
    assert parts == ["Before", "image", "after"]
    assert_colours(page.locator(".strip"), BLUE, RED)
    assert [own.split() for own in texts(page, ".cell")] == [
        ["Step", "0", "reward", "0"],
        ["Step", "1", "reward", "0.5"],
    ]
    assert (tmp_path / "page.html").read_text("utf-8").count("data:image/webp") == 4
    page.fill("#image-prompt", "sphere")
    assert page.locator(".strip").count() == 0


def test_an_asynchronous_run(open_report, real):
    run = real.asynchronous
    page = open_report(run.folder)
    gaps = ["weights/probe_logprob_max_diff", "train/stale_logprob_abs_diff", "train/stale_logprob_max_diff", FRESH_GAP]
    for gap in gaps:
        logged = [(own["step"], pytest.approx(own[gap])) for own in run.steps if gap in own]
        assert table_of(page, gap) == logged != []
    fresh = sum(FRESH_GAP in own for own in run.steps)
    assert f"Measured at {fresh} of 6 steps" in chart(page, FRESH_GAP).inner_text()
    page.select_option("#step", "all")
    page.select_option("#order", "Stalest")
    most = max(run.column("rollout/staleness_max"))
    assert f"{most} step{'s' * (most > 1)} stale" in page.locator(".episode").first.inner_text()

    page = open_report(run.folder, real.resumed.folder)
    assert ["schedule (provider)", "fully_async", "sync"] in [own.split("\t") for own in texts(page, "#differences tr")]


def test_the_summary_tells_noise_from_learning_and_flags_nan(open_report, tmp_path, model):
    chance = Random(0)
    for name, slope in (("flat", 0), ("learnt", 0.01), ("broken", 0)):
        rewards = [0.32 + slope * step + chance.gauss(0, 0.05) for step in range(40)]
        hidden = [1] * 30 + [float("nan") if name == "broken" else 2] * 9 + [1]
        make_run(tmp_path / name, model, rows_of(rollout__reward_mean=rewards, own__figure=hidden))
    page = open_report("flat", "learnt", "broken")
    assert [own.partition(" by ")[0] for own in texts(page, ".finding")] == [
        "No clear change",
        "Rose",
        "No clear change",
    ]
    assert re.search(r"0\.3\d+ ± 0\.01\d → 0\.6\d+ ± 0\.0\d+\nsteps 1.10 → steps 31.40", texts(page, ".change")[1])
    alarms = [texts(own, ".alarm") for own in page.locator(".run").all()]
    assert alarms == [[], [], ["Metrics became NaN or infinite at step 31: own/figure"]]
    assert chart(page, "own/figure").is_visible()
    assert chart(page, "own/figure").locator("polyline").count() == 4


@pytest.fixture
def long_run(tmp_path, model):
    rewards = [step + 0.125 + 1000 * (step == 2001) for step in range(1, 5001)]
    return make_run(tmp_path / "long", model, rows_of(rollout__reward_mean=rewards, train__loss=[0, 5] * 2500))


def test_every_step_of_a_long_run_is_reached_by_keyboard_and_mouse(open_report, long_run):
    page = open_report(long_run)
    figure, loss = chart(page, REWARD), chart(page, "train/loss")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return reading(figure)

    def steps_in_view():
        return [int(page.get_by_label(end, exact=True).input_value()) for end in ("First step", "Last step")]

    page.get_by_label("Last step").focus()
    assert press("Tab", "ArrowLeft") == "4999.125 step 4999"
    assert press("Home", *["PageUp"] * 4) == "3001.125 step 2001"
    assert page.locator(":focus").get_attribute("aria-valuetext") == "3001.125 step 2001"
    press("+", "+")
    assert steps_in_view() == [1376, 2626]
    assert reading(loss) == "5 step 2626"
    assert (press("End"), steps_in_view()) == ("5000.125 step 5000", [3750, 5000])
    press("0")
    assert steps_in_view() == [0, 5000]

    box = figure.locator(".level").first.bounding_box()
    page.mouse.move(box["x"] + 0.2 * box["width"], box["y"] - 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] - 20)
    page.mouse.up()
    assert steps_in_view() == pytest.approx([1000, 3000], abs=30)
    page.get_by_role("button", name="Show all steps").click()
    for end, step in (("First step", 1900), ("Last step", 2049)):
        page.get_by_label(end, exact=True).fill(str(step))
        page.keyboard.press("Enter")
    figure.get_by_role("button", name="Table").click()
    assert texts(page, "dialog tbody tr")[50:52] == ["2000\t2000.125", "2001\t3001.125"]
    page.get_by_role("button", name="Earlier rows").click()
    assert texts(page, "dialog tbody tr")[0] == "1900\t1900.125"
    page.get_by_role("button", name="Close").click()

    page.select_option("#smoothing", "5")
    assert reading(loss) == "0 step 2049, smoothed 2"
    raw, smooth = loss.locator("polyline").evaluate_all("lines => lines.map(line => line.getBBox().height)")
    assert smooth == pytest.approx(raw / 5, rel=0.02)


def test_a_phone_reads_by_touch_and_keeps_the_legend_in_view(open_report, long_run, real, tmp_path):
    other = shutil.copytree(real.images.folder, tmp_path / ("a_long_name_" * 8))
    page = open_report(long_run, other, **PHONE)
    figure = chart(page, "train/loss")
    figure.locator("svg").tap()
    step = int(figure.get_by_role("slider").get_attribute("aria-valuenow"))
    assert 2000 < step < 2300
    figure.get_by_role("button", name="Next step").tap()
    assert reading(figure) == f"{5 * (step % 2)} step {step + 1}, long"
    figure.get_by_role("button", name="Zoom in").tap()
    assert page.get_by_role("button", name="Show all steps").is_visible()
    for width in (900, 360):
        page.set_viewport_size({"width": width, "height": 700})
        page.locator("footer").scroll_into_view_if_needed()
        boxes = [key.bounding_box() for key in page.locator(".legend span").all()]
        assert [0 <= box["x"] <= width - box["width"] and 0 < box["y"] < 150 for box in boxes] == [True, True]
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_every_metric_is_drawn_or_listed_and_can_be_found(open_report, tmp_path, model):
    ramp = list(range(40))
    curves = {"rollout__reward_mean": ramp, "rollout__reward__only": ramp, "train__lr": [2] * 40, "own__deep": ramp}
    make_run(tmp_path / "run", model, [*rows_of(**curves, own__once=[7]), {"step": 1, FRESH_GAP: 4e-7}])
    page = open_report("run")
    assert [" ".join(own.split()) for own in texts(page, ".listed")] == [
        "The same as another chart: rollout/reward/only = rollout/reward_mean",
        "Never changed: train/lr 2",
        "Measured once: own/once 7 at step 1",
    ]
    assert reading(chart(page, FRESH_GAP)) == "4e-7 step 1"
    assert "Measured at 1 of 40 steps" in chart(page, FRESH_GAP).inner_text()
    assert not chart(page, "own/deep").is_visible()
    for query, found in (("OWN", ["own/deep", "own/once"]), ("rate learning", ["train/lr"]), ("nothing", [])):
        page.fill("#metric", query)
        assert texts(page, "figure:visible code") == found
    page.fill("#metric", "")
    page.get_by_role("button", name="Draw rollout/reward/only").click()
    assert texts(page, "figure code") == ["rollout/reward/only"]


def test_episodes_are_sorted_and_searched_by_what_their_cards_show(open_report, tmp_path, model):
    episodes = [
        sample(("mid", 1, 0), reward=2, label="pear"),
        sample(("lowest", 1, 0), episode=1, reward=-1, status="truncated"),
        sample(("hi", 1, 0), group=1, reward=10, reward_terms={"style": 4, "truth": 6}),
    ]
    page = open_report(make_run(tmp_path / "run", model, rows_of(x=[1]), episodes))
    orders = {"Highest reward": "hi mid lowest", "Lowest reward": "lowest mid hi", "Shortest": "hi mid lowest"}
    for order, expected in (orders | {"Not completed": "lowest mid hi", "Row": "mid lowest hi"}).items():
        page.select_option("#order", order)
        assert texts(page, ".response") == expected.split()
    searches = {"truncated": "lowest", "reward 10": "hi", "PEAR": "mid lowest", "style 4": "hi", "worst": "lowest"}
    for query, expected in searches.items():
        page.fill("#search", query)
        assert texts(page, ".response") == expected.split()
    assert "Found in 1 of the 3 here" in page.locator("#scope").inner_text()


def test_the_chosen_step_is_kept_and_a_hidden_run_is_gone_everywhere(open_report, tmp_path, model):
    settings = {"one": {"a": None, "b": 1}, "two": {"b": 1, "c": []}, "short": {"b": 2}}
    for name, steps in (("one", 3), ("two", 3), ("short", 1)):
        episodes = [sample((f"{name} {step}", 1, 0), step=step) for step in range(1, steps + 1)]
        make_run(tmp_path / name, model, rows_of(rollout__reward_mean=range(steps)), episodes, settings[name])
    page = open_report("one", "two", "short")
    assert texts(page, "#differences td:first-child") == ["b"]
    page.select_option("#step", "2")
    for name, step in (("short", 1), ("two", 2)):
        page.select_option("#run", name)
        assert texts(page, ".response") == [f"{name} {step}"]
        assert ("Step 2 is not here" in page.locator("#scope").inner_text()) == (step != 2)
    page.get_by_role("checkbox", name="two").uncheck()
    assert texts(page, ".legend span") == texts(page, "#run option") == ["one", "short"]
    assert (texts(page, ".response"), chart(page, REWARD).locator("polyline").count()) == (["one 2"], 2)
    page.get_by_role("checkbox", name="short").uncheck()
    assert page.locator("#differences").count() == 0
    page.get_by_role("checkbox", name="one").uncheck()
    assert page.locator("figure, .episode").count() == 0
