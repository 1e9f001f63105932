"""Setting runs up, and reading what they leave behind."""

import json
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import load_file

from miles_core import Episode, Group, Prompt, Provider, Sampling, Segment, hookimpl
from miles_core.specs.providers import SLOTS
from miles_core.testing import FinishedRun
from miles_core.testing.bench import tiny_settings


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def small_run(model, prompts):
    return tiny_settings() | {"model.path": str(model), "data.path": str(prompts)}


def as_words(settings):
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


def plugin(slot, part, name="mine", default=True):
    """A plugin that fills one slot with this object."""
    provider = Provider(name, lambda settings, context: part, slot=slot, default=default)
    return plugin_with(**{SLOTS[slot].hook: lambda: provider}, name=f"{name}_{slot}_plugin")


def plugin_with(name="test_plugin", **hooks):
    module = ModuleType(name)
    vars(module).update({hook: hookimpl(function) for hook, function in hooks.items()})
    return module


def first_logprob_as_reward(prompts):
    """Settings under which `eval/sums` changes with any change of the engine's weights."""
    source = (
        "def miles_reward(): return Provider('first', lambda *_: lambda e: e.segments[0].logprobs[0], default=True)"
    )
    Path("first_logprob.py").write_text(f"from miles_core import Provider, hookimpl\n@hookimpl\n{source}")
    return {"plugins": ["first_logprob.py"], "eval_sets.paths": {"sums": str(prompts)}}


def episode_of(response="", label=None, *, status="completed", reward=None, group=0, index=0, segments=None):
    prompt = Prompt(0, "prompt", [1, 5], label)
    segments = segments or [segment_of([1, 5], [7, 8])]
    return Episode(prompt, group, index, 0, Sampling(8), segments, {}, response, status, reward)


def segment_of(prompt_ids, response_ids, mask=None):
    length = len(response_ids)
    return Segment(list(prompt_ids), list(response_ids), [-1.0] * length, mask or [1] * length, [0] * length)


def group_of(id, rewards):
    episodes = [episode_of(reward=reward, group=id, index=index) for index, reward in enumerate(rewards)]
    return Group(id, episodes[0].prompt, episodes)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Run(FinishedRun):
    @property
    def trained_rows(self):
        return [sample["row"] for sample in self.samples if sample["episode"] == sample["segment"] == 0]

    @property
    def weights(self):
        return load_file(self.folder / "hf" / "model.safetensors")

    @property
    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())

    def column(self, name):
        return [step[name] for step in self.steps]

    def assert_same_as(self, other):
        def without_timings(run):
            rows = read_rows(run.folder / "metrics.jsonl")
            return [{key: value for key, value in row.items() if not key.startswith("perf/")} for row in rows]

        assert without_timings(self) == without_timings(other)
        assert self.samples == other.samples
        assert self.dropped == other.dropped
        torch.testing.assert_close(self.weights, other.weights, rtol=0, atol=0)
