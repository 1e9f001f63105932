"""Writes the pages that come from the code. A test fails when they are out of date."""

import ast
import inspect
import re
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import miles_core
from miles_core import capabilities, testing
from miles_core.config.reference import reference_page
from miles_core.config.request import Given, Request
from miles_core.driver.api import TRAIN_SLOTS
from miles_core.driver.context import Context
from miles_core.plugins.discovery import HOOKS, PluginSet
from miles_core.plugins.plan import Plan
from miles_core.specs import hooks as hookspecs
from miles_core.specs.providers import SLOTS

sys.path.append(str(Path(__file__).parent.parent / "tests"))

_PROTOCOLS = {
    "episode": ["EpisodeFunction"],
    "reward": ["Reward", "GroupReward"],
    "loss_term": ["LossTerm"],
    "trainer": ["Trainer", "SequenceLoss"],
    "optimizer": ["Optimizer", "Stepper"],
    "numerics": ["Numerics", "Gap"],
    "launcher": ["Launcher", "WorkerHandle", "Rank"],
    "model": ["ModelKind", "ModelSource"],
    "renderer": ["Renderer", "Tokenized", "ParsedReply", "ToolCall"],
    "role": ["Role", "RolePlan", "StepBatches"],
}
_SUITES = {suite.slot: suite for name in testing.__all__ if hasattr(suite := getattr(testing, name), "slot")}
_UNSHOWN = ("#", "@runtime_checkable")
_HOOKS_HEAD = """\
# Hooks

Written by `make docs` from the specifications in the code. A hook is a plain function with the decorator `@hookimpl`,
and runs once per process. [Plugins](plugins.md) says how providers are chosen, [Testing](testing.md) how to run a
contract, and the [API](api.md) lists the types and the optional [capabilities](api.md#capabilities).
"""
_API_HEAD = """\
# API

Written by `make docs` from the code. Plugins import from `miles_core` and `miles_core.testing`, and from nowhere else.
What is shown here is kept in later releases; other members are the core's own.
What providers build is under [Hooks](hooks.md). The names that most plugins need come first.
"""
_FAMILIES_HEAD = """\
# Tested families

Written by `make docs` from the lists in `tests/families.py`, which the tests run: a test fails if a cell is wrong. Some of
them run only in `make acceptance`. Each family is a
checkpoint of four layers with random weights, on a CPU. A [model](models.md) that is not here usually works.

| Family | Engine `torch` | Trainers `torch`, `fsdp` | LoRA, reference, critic, resume | Routing replay | SGLang | Megatron | `true_on_policy` |
|---|---|---|---|---|---|---|---|
"""
_FAMILIES_FOOT = """
| Cell | The test |
|---|---|
| Engine | On the fast path, log-probs over several turns are plain transformers' within 2e-4 in float32 |
| Trainers | On the fast path, the gradient is plain transformers', and at a rate of 0 the export equals the input. Two ranks equal one |
| Routing replay | With the engine made to choose other experts, replay closes the gap |
| SGLang: Trains | The real server passes `--check-weight-update-equal`, and then samples within 1e-3 of the trainer. A vision model does so with images |
| SGLang: Loads | It passes that check, but its layers need kernels that a CPU lacks. There MLA runs, with wrong log-probs |
| SGLang: Text only | It trains on text. Images are [refused](sglang.md#images), since SGLang's log-probs for them are not transformers' |
| SGLang: No model | SGLang has no implementation of its own. Images are refused |
"""
# Each public name is in one of these, or in hooks.md under its slot.
_BY_READER = {
    "Every plugin": "Provider setting InputError MilesError PluginError RunContext Config",
    "Rewards and filters": "Episode Prompt Group Refusal NoVerdict is_outage",
    "Losses": "TrainingSequence TokenLoss",
    "Episodes and schedules": "Policy Turn Segment Sampling ModelInfo Rollouts describe_rewards derive_seed",
    "Evaluators and observers": "EvalPoint EvalResult EvalSkip Player Event RunStarted PhaseStarted GroupsCollected "
    "StepFinished EvalFinished",
    "Running from Python": "train evaluate RunResult",
    "Commands, slots and users' functions": "Command Flags Slot load_function passed_object awaited call_within in_own_thread redact printable",
    "Attachments and records": "Attachment Blobs Record KeptSets prefix_key Placeholder",
    "Backends": "GenerationRequest Generation Update Tally balanced learning_rate Weights WorkerLost loading_model "
    "model_class position_limit write_weights",
}
_CAPABILITIES = [
    own for own in vars(capabilities).values() if inspect.isclass(own) and own.__module__ == capabilities.__name__
]


def _protocols(slot: str) -> list[str]:
    return _PROTOCOLS.get(slot, [slot.capitalize()])


def _outline(definition: Any) -> str:
    """Its source, less private members, members for the core, and the bodies of functions."""
    source = textwrap.dedent(inspect.getsource(definition))
    (node,) = ast.parse(source).body
    return "\n".join(_outline_lines(node, source.splitlines())).replace(":\n\n    ", ":\n    ")


def _outline_lines(node: Any, lines: list[str]) -> list[str]:
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
    if (
        not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        or node.body[0].lineno == node.lineno
    ):
        return [""] * hasattr(node, "body") + lines[first - 1 : node.end_lineno]
    head = [line for line in lines[first - 1 : node.body[0].lineno - 1] if not line.lstrip().startswith(_UNSHOWN)]
    if isinstance(node, ast.ClassDef):
        return head + [line for member in _shown_members(node) for line in _outline_lines(member, lines)]
    head = [""] * bool(node.col_offset) + head
    if ast.get_docstring(node):
        return head + _outline_lines(node.body[0], lines)
    return [*head[:-1], f"{head[-1]} ..."]


def _shown_members(node: ast.ClassDef) -> list[ast.stmt]:
    members: list[ast.stmt] = []
    for member in node.body:
        if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
            private = member.name.startswith("_") and member.name not in ("__init__", "__call__")
            built_by_the_core = member.name == "__init__" and not node.name.startswith(
                ("Scripted", "Tally", "ModelKind")
            )
            if not private and not built_by_the_core and not (ast.get_docstring(member) or "").startswith("For the "):
                members.append(member)
        elif isinstance(member, ast.AnnAssign | ast.Expr):
            members.append(member)
    return members


def _code(definitions: list[Any]) -> str:
    return "```python\n" + "\n\n\n".join(map(_outline, definitions)) + "\n```\n"


def hooks_page() -> str:
    parts, candidates = [_HOOKS_HEAD], PluginSet().candidates
    for hook in HOOKS:
        specification = getattr(hookspecs, hook)
        parameters = ", ".join(inspect.signature(specification).parameters)
        parts.append(f"## `{hook}({parameters})`\n\n{inspect.getdoc(specification)}\n")
        for name, slot in SLOTS.items():
            if slot.hook == hook:
                built_in = (
                    ", ".join(f"`{candidate.name}`" for candidate in candidates if candidate.slot == name) or "none"
                )
                suite = _SUITES[name]
                checks = [(test, getattr(suite, test).__doc__) for test in dir(suite) if test.startswith("test_")]
                parts += [
                    f"### Slot `{name}`\n\nChosen by `{slot.key}`. Bundled: {built_in}.\n",
                    _code([getattr(miles_core, protocol) for protocol in _protocols(name)]),
                    f"`{suite.__name__}` checks:\n",
                    "".join(f"- *{test[5:].replace('_', ' ').capitalize()}.* {text}\n" for test, text in checks),
                ]
    return "\n".join(parts)


def api_page() -> str:
    elsewhere = {name for slot in SLOTS for name in (*_protocols(slot), _SUITES[slot].__name__)}
    sections = {title: [getattr(miles_core, name) for name in names.split()] for title, names in _BY_READER.items()}
    placed = {
        *elsewhere,
        *" ".join(_BY_READER.values()).split(),
        "__version__",
        "capabilities",
        "hookimpl",
        "WeightKind",
    }
    if unplaced := set(miles_core.__all__) - placed:
        raise ValueError(f"Add {unplaced.pop()} to _BY_READER.")
    backends = sections.pop("Backends")
    sections["`miles_core.testing`"] = [getattr(testing, name) for name in testing.__all__ if name not in elsewhere]
    sections |= {"Backends": backends, "Capabilities": [capabilities.implements, *_CAPABILITIES]}
    parts = [_API_HEAD]
    for title, members in sections.items():
        parts.append(f"## {title}\n")
        if title == "Capabilities":
            parts.append(f"These are in `from miles_core import capabilities`.\n{inspect.getdoc(capabilities)}\n")
        for member in members:
            parts += [f"### `{member.__name__}`\n", _code([member])]
    return "\n".join(parts)


def families_page() -> str:
    import families

    rows = []
    for name in families.FAMILIES:
        replay = "Yes" if name in families.MIXTURES else "No experts"
        megatron, exact = ("Yes" if name in own else "Refused" for own in (families.ON_MEGATRON, families.EXACT))
        cells = f"`{name}`", "Yes", "Yes", "Yes", replay, families.ON_SGLANG[name], megatron, exact
        rows.append(f"| {' | '.join(cells)} |\n")
    return _FAMILIES_HEAD + "".join(rows) + _FAMILIES_FOOT


def _first_fit(model: Path, reply: int, memory: int) -> str:
    from miles_bundled_torch.memory.command import estimate_of

    settings = {"model.path": model, "rollout.max_response_len": reply, "torch.device_memory_gib": memory}
    for name, changes in {"Full": {}, "Offload": {"optim.cpu_offload": True}, "LoRA": {"lora.rank": 32}}.items():
        (request := Request()).add(settings | changes)
        if (estimate := estimate_of(Context(Plan.make(request, PluginSet(), TRAIN_SLOTS, is_whole=False)))).fits:
            return f"{name}, {estimate.sequences_at(estimate.load.longest)}"
    return "No"


def memory_page() -> str:
    """Only the rows of its table are generated."""
    from real_sizes import SIZES, real_config

    rows = ""
    with tempfile.TemporaryDirectory() as scratch:
        for size, reply in ((size, reply) for size in SIZES for reply in (8192, 32768)):
            cells = (_first_fit(real_config(Path(scratch, size), size), reply, memory) for memory in (24, 48, 80))
            rows += f"| {size} | {reply:,} | {' | '.join(cells)} |\n"
    text = Path(__file__).with_name("memory.md").read_text("utf-8")
    return re.sub(r"(\| Model \| Reply .*\n.*\n)(\|.*\n)*", lambda found: found[1] + rows, text)


def pages() -> dict[Path, str]:
    own_plugins = sorted(Path(__file__).parent.parent.glob("plugins/*/pyproject.toml"))
    everything = PluginSet(Given(path.parent.name) for path in own_plugins)
    texts = {"settings.md": reference_page(everything.catalog), "hooks.md": hooks_page(), "api.md": api_page()}
    texts |= {"families.md": families_page(), "memory.md": memory_page()}
    return {Path(__file__).with_name(name): text for name, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
