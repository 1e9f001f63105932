"""Guessing which flag or key a misspelt one stands for."""

import difflib
import re
from collections.abc import Collection, Iterable

from miles_core.types.errors import suggestion

_LEAST_LIKENESS = 0.75
# What other trainers call the main flags. The nearest spelling of these would mean something else.
_ELSEWHERE = {
    "--hf-checkpoint": "--model --model-name --model-path --model-name-or-path",
    "--prompt-data": "--data --dataset --dataset-name --train-data --train-file",
    "--rm-type": "--reward --reward-func --reward-function",
    "--num-rollout": "--steps --max-steps --num-steps --train-steps",
    "--num-epoch": "--epochs --num-epochs --num-train-epochs",
    "--rollout-batch-size": "--batch-size",
    "--n-samples-per-prompt": "--group-size --num-generations --n-samples",
    "--rollout-max-response-len": "--max-tokens --max-new-tokens --max-completion-length",
    "--rollout-temperature": "--temperature",
    "--rollout-shuffle": "--shuffle",
    "--lr": "--learning-rate",
    "--save": "--output-dir",
    "--load": "--resume --resume-from-checkpoint",
}


def flag_for(flag: str, known: Collection[str]) -> str:
    """Return a sentence that offers the flag that was probably meant, or nothing."""
    ours = next((own for own, others in _ELSEWHERE.items() if flag in others.split()), None)
    return f"Did you mean {ours}?" if ours else respelling(flag, known).strip()


def respelling(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers a known name, or nothing.

    A word that the known name lacks is no slip: it asks for something else, as the q of `--q-lora-rank` does.
    """
    typed = _words(name)

    def has_each_word(own: list[str]) -> bool:
        return "".join(typed) == "".join(own) or all(any(_is_like(word, other) for other in own) for word in typed)

    close = difflib.get_close_matches(name, list(known), n=10, cutoff=0.7)
    return suggestion(name, [own for own in close if has_each_word(_words(own))])


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _is_like(typed: str, word: str) -> bool:
    return sorted(typed) == sorted(word) or difflib.SequenceMatcher(None, typed, word).ratio() >= _LEAST_LIKENESS
