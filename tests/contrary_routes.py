"""A built-in engine that sends each token to its worst experts, and episodes that give replay work to do."""

import torch
from miles_bundled_torch.engine import TorchEngine
from runs import plugin
from torch.overrides import TorchFunctionMode

GAP, DIFFER = "train/train_rollout_logprob_max_diff", "train/routes_differ_ratio"
REPLAY = {"routing_replay.required": True}


class _Worst(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.topk, torch.Tensor.topk) and args[0].shape[1:] == (4,):
            return torch.topk(args[0], 2, largest=False)
        return function(*args, **kwargs or {})


def choose_contrarily(monkeypatch):
    """With two of four experts, no token then gets one that a trainer would choose."""

    def step(engine, *arguments, plain=TorchEngine._step):
        with _Worst():
            return plain(engine, *arguments)

    monkeypatch.setattr(TorchEngine, "_step", step)


async def _three_turns(episode, policy):
    for observation in ([70, 71], [72] * (1 + episode.index)):
        await policy.generate(episode, max_tokens=2)
        policy.observe(episode, observation)
    await policy.generate(episode)


def in_turns():
    return plugin("episode", _three_turns)
