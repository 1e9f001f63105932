"""A plugin with a policy that has no tokenizer: it walks towards a row's target in Gaussian steps."""

import asyncio
import itertools
import math
import random
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from miles_core import Generation, ModelKind, Prompt, Provider, Record, Update, hookimpl

TARGETS, STEPS, NOISE = (1.5, -1.0, 0.5), 3, 0.3


def log_density(move, mean):
    return -((move - mean) ** 2) / (2 * NOISE**2) - math.log(NOISE * math.sqrt(2 * math.pi))


class Targets:
    def __init__(self, settings, context):
        self.drawn = 0

    def draw(self):
        row, self.drawn = self.drawn % len(TARGETS), self.drawn + 1
        return Prompt(row, f"Walk to {TARGETS[row]}.", [], TARGETS[row])

    def state_dict(self):
        return {"drawn": self.drawn}

    def load_state_dict(self, state):
        self.drawn = state["drawn"]


@dataclass(frozen=True)
class Walk:
    row: int
    seed: int
    done: int


class Walker:
    """It takes at most two steps for a request, so that every walk is interrupted."""

    def __init__(self, settings, context):
        self.means = torch.zeros(len(TARGETS), STEPS)

    async def generate(self, walk):
        await asyncio.sleep(0)
        steps = range(walk.done, min(STEPS, walk.done + 2))
        means = [float(self.means[walk.row, step]) for step in steps]
        moves = [random.Random(walk.seed + step).gauss(mean, NOISE) for step, mean in zip(steps, means, strict=True)]
        records = {"move": Record(walk.done, [[walk.row, move] for move in moves])}
        finish = "stop" if steps.stop == STEPS else "interrupted"
        return Generation(
            [], list(itertools.starmap(log_density, zip(moves, means, strict=True))), finish, records=records
        )

    async def load_weights(self, tensors):
        self.means = tensors["means"].clone()
        return ["means"]

    async def start(self): ...

    async def pause(self): ...

    async def resume(self, version): ...


async def walk(episode, policy):
    (segment,) = episode.segments
    while segment.length < STEPS:
        segment.append(await policy.sample(Walk(episode.prompt.row, episode.seed, segment.length)))
    episode.metadata["end"] = float(sum(piece.values[:, 1].sum() for piece in segment.records["move"]))
    episode.status = "completed"


def nearness(episode):
    return -abs(episode.metadata["end"] - episode.label)


class Means:
    def __init__(self, settings, context):
        self.means = torch.zeros(len(TARGETS), STEPS, requires_grad=True)

    def start(self, inputs): ...

    def _logprobs(self, sequence):
        rows, moves = sequence.recorded("move").float().T
        return log_density(moves, self.means[int(rows[0])])

    def score(self, sequences, name):
        assert name == "old_logprobs"
        return [self._logprobs(sequence).detach() for sequence in sequences]

    def update(self, sequences, loss, lr):
        logprobs = list(map(self._logprobs, sequences))
        total = sum(loss(sequence.replace(logprobs=own))[0] for sequence, own in zip(sequences, logprobs, strict=True))
        (gradient,) = torch.autograd.grad(total, self.means)
        self.means.data -= lr * gradient
        return Update(float(gradient.norm()), {"loss": total.item()}, [own.detach() for own in logprobs])

    def named_weights(self):
        yield "means", self.means.detach()

    def save(self, folder):
        save_file(dict(self.named_weights()), folder / "model.safetensors")

    export = save

    def load(self, folder, *, weights_only):
        self.means.data = load_file(folder / "model.safetensors")["means"].clone()


@hookimpl
def miles_model():
    return Provider("walker", ModelKind, slot="model", default=True)


@hookimpl
def miles_rollout():
    return [Provider("targets", Targets, slot="source", default=True), Provider.of(walk, slot="episode")]


@hookimpl
def miles_reward():
    return Provider.of(nearness)


@hookimpl
def miles_backend():
    return [
        Provider("walker", Walker, slot="engine", default=True, records=("move",)),
        Provider("means", Means, slot="trainer", default=True, records=("move",)),
    ]
