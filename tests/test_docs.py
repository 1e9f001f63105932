"""The commands, flags and links in the docs. The first pages and the examples are run by tests of their own."""

import json
import re
import shlex
import sys

import pytest
from environments import ROOT, run

from miles_core.config.catalog import RESERVED_FLAGS
from miles_core.config.request import Given
from miles_core.plugins.discovery import PluginSet

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("plugins/**/README.md"))]
RUN_FOR_REAL = ("install.md", "first-run.md", "own-data.md", "first-tool.md", "tutorial.md")
CATALOG = PluginSet(Given(path.parent.name) for path in ROOT.glob("plugins/*/pyproject.toml")).catalog
# Of other programs, or stand-ins for any flag.
FOREIGN = {
    "--enable-return-routed-experts",
    "--enable-lora",
    "--max-lora-rank",
    "--lora-target-modules",
    "--no-index",
    "--hook",
    "--flag",
    "--rehearse",
    "--enable-deterministic-inference",
}
FOREIGN |= {"--preferred-sampling-params", "--enable-token-space-processor", "--rl-on-policy-target"}
FOREIGN |= {"--language-model-only", "--language-only"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("miles ")]


@pytest.mark.parametrize(
    "page",
    [own for own in PAGES if commands(own) and own.name not in RUN_FOR_REAL],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_each_command_resolves(miles, train, prompts, tmp_path, page):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "my.yaml").write_text(blocks(ROOT / "docs/configuration.md", "yaml")[0])
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / named[1]).write_text(block)
    for folder in sorted(set(re.findall(r"runs/\w+", page.read_text()))):
        train({"run.save": folder, "train.steps": 1, "eval_sets.paths": {"sums": str(prompts)}})
    for words in commands(page):
        result = miles(*words, *([] if words[0] in ("new-plugin", "plugins") else ["--dry-run"]))
        assert result.status == 0, f"miles {shlex.join(words)}: {result.err}"


def test_each_algorithm_resolves(miles):
    table = (ROOT / "docs/algorithms.md").read_text().split("| To run |")[1].split("\n\n")[0]
    recipes = re.findall(r"`(--.*)`", table)
    assert len(recipes) > 5
    for flags in recipes:
        given = ["--hf-checkpoint", "m", "--prompt-data", "d", "--rm-type", "math", "--num-epoch", 1]
        result = miles("train", *given, *flags.replace(" N", " 64").split(), "--dry-run")
        assert result.status == 0, f"{flags}: {result.err}"


def flags_in(page):
    """Those in the page's inline code that no setting declares."""
    spans = re.findall(r"`([^`\n]+)`", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S))
    ours = (span for span in spans if span.startswith(("--", "miles ")))
    flags = {flag for span in ours for flag in re.findall(r"(?<!\S)(--[a-z][a-z0-9-]*[a-z0-9])(?!\S)", span)}
    declared = {*CATALOG.by_flag, *(flag.replace("--", "--no-") for flag in CATALOG.by_flag)}
    return sorted(flag for flag in flags - declared - {*RESERVED_FLAGS, *FOREIGN} if not CATALOG.open_to(flag))


def test_each_flag_that_a_page_offers_works(miles):
    """Only the page on upstream's command lines may name a flag that is refused."""
    for page in (own for own in PAGES if own.name != "upstream.md"):
        for flag in flags_in(page):
            assert miles("train", "quickstart", flag, "--dry-run").status == 0, f"{page.name}: {flag}"


def test_each_flag_of_upstream_is_translated_or_refused_with_advice(miles):
    said = miles("train", "quickstart", *flags_in(ROOT / "docs/upstream.md"), "--dry-run").err
    assert not re.findall(r"Unknown flag .*(?:--help lists|Did you mean).*", said)


@pytest.mark.integration
def test_the_site_builds_in_strict_mode_and_can_be_searched(tmp_path):
    run(sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path / "site", cwd=ROOT)
    entries = json.loads((tmp_path / "site/search/search_index.json").read_text())["docs"]
    assert any(own["location"].startswith("glossary.html") and "Verdict" in own["text"] for own in entries)
    assert 'href="repository/examples/infra_features/vision/index.html"' in (tmp_path / "site/vision.html").read_text()


def test_each_link_leads_somewhere():
    for page in (*PAGES, ROOT / "CONTRIBUTING.md", *ROOT.glob("examples/*/*/README.md")):
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / (path or page.name)
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings], page.name
