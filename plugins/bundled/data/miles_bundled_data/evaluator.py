"""Evaluating the live policy on sets of prompts."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from math import comb, fsum
from statistics import fmean

from loguru import logger

from miles_bundled_data.names import with_names
from miles_bundled_data.prompts import Naming, PromptSet
from miles_bundled_data.scores import Scores, require_a_grade
from miles_bundled_data.sets import merged, read_as
from miles_bundled_data.settings import DataSettings, SetSettings
from miles_core import EvalPoint, EvalResult, Group, InputError, RunContext, Sampling, derive_seed, setting

_HELD_OUT_SPLITS = ("test", "validation")
_FIGURES = ("-stderr", "-graded_mean", "-truncated_ratio", "-none_reward_ratio", "-forfeited_ratio", "-overlong_ratio")


@dataclass(frozen=True)
class EvalSet(SetSettings):
    n_samples: int | None = setting(None, "As --n-samples-per-eval-prompt.", minimum=1)
    max_response_len: int | None = setting(None, "As --eval-max-response-len.", minimum=1)
    temperature: float | None = setting(None, "As --eval-temperature.", minimum=0)
    top_p: float | None = setting(None, "As --eval-top-p.", above=0, maximum=1)
    top_k: int | None = setting(None, "As --eval-top-k.", minimum=-1)

    def reward_key(self, name: str) -> str:
        return f"{'eval_sets' if self.reward else 'data'}.sets.{name}.reward"


@dataclass(frozen=True)
class EvalSetSettings:
    """The evaluator `eval_sets`: the mean reward and pass@k on held-out prompts. What is unset is as in training."""

    paths: Mapping[str, str] = setting(
        {},
        "The sets, by name. A file that is given without one has the stem of its own.",
        flag="--eval-prompt-data",
        kind="input_path",
        is_data=True,
        pairs=with_names,
    )
    sets: Mapping[str, EvalSet] = setting(
        {},
        "Sets with settings of their own. One is read and scored like the training dataset of its name.",
        flag="--eval-sets",
        replaces="eval_sets.paths",
    )
    n_samples: int = setting(1, "Episodes per prompt.", flag="--n-samples-per-eval-prompt", minimum=1)
    max_response_len: int | None = setting(
        None, "Most tokens sampled in one episode.", flag="--eval-max-response-len", minimum=1
    )
    temperature: float | None = setting(
        None, "Sampling temperature. 0 is greedy.", flag="--eval-temperature", minimum=0
    )
    top_p: float | None = setting(None, "As --rollout-top-p.", flag="--eval-top-p", above=0, maximum=1)
    top_k: int | None = setting(None, "As --rollout-top-k.", flag="--eval-top-k", minimum=-1)
    input_key: str | None = setting(None, "As --input-key.", flag="--eval-input-key")
    label_key: str | None = setting(None, "As --label-key.", flag="--eval-label-key")

    def each(self) -> dict[str, EvalSet]:
        """Return every set, with this section's values where it has none."""
        shared = [own.name for own in dataclasses.fields(EvalSet) if hasattr(self, own.name)]
        sets = {
            name: dataclasses.replace(own, **{key: getattr(self, key) for key in shared if getattr(own, key) is None})
            for name, own in merged(self.paths, self.sets, EvalSet, "eval_sets.sets").items()
        }
        for name in (name for name, own in sets.items() if own.top_k == 0):
            raise InputError(f"The top-k of the evaluation set {name} must be positive, or -1 for all tokens.")
        return sets


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def _sizes_up_to(size: int) -> list[int]:
    return sorted({size, *(2**power for power in range(size.bit_length()))})


def metric_faults(metric: str, sets: Mapping[str, EvalSet]) -> Iterator[str]:
    """Refuse a --keep-best that no evaluation of these sets will have."""
    known = [
        f"{name}{end}"
        for name, own in sets.items()
        for end in ("", *_FIGURES, *(f"-pass@{k}" for k in _sizes_up_to(own.n_samples or 1)))
    ]
    if (wanted := metric.removeprefix("eval/")) not in known and wanted.partition("-reward/")[0] not in sets:
        hint = "".join(f" Did you mean {own}?" for own in get_close_matches(wanted, known, 1))
        yield f"--keep-best {metric} is no metric of the evaluation sets {', '.join(sets)}.{hint}"


def _sampling(own: EvalSet, training: Sampling) -> Sampling:
    given = {"max_tokens": own.max_response_len, "temperature": own.temperature, "top_p": own.top_p, "top_k": own.top_k}
    return dataclasses.replace(training, **{key: value for key, value in given.items() if value is not None})  # type: ignore[arg-type]


class EvalSets:
    def __init__(self, settings: EvalSetSettings, context: RunContext) -> None:
        if not (sets := settings.each()):
            raise InputError("The evaluator eval_sets needs --eval-prompt-data NAME PATH.")
        data = context.config.section(DataSettings)
        self._settings, self._sets = sets, {}
        for name, own in sets.items():
            assert own.path is not None
            naming = Naming(name, own.reward_key(name))
            reading = read_as(data, data.sets.get(name), own)
            self._sets[name] = PromptSet(own.path, reading, context, _HELD_OUT_SPLITS, naming)
            self._sets[name].read()
        self._seed = derive_seed(context.config.run.seed, context.config.rollout.seed, "eval")
        self._lowest: dict[str, float] = {}
        self._by_rewards = defaultdict[frozenset[str], list[str]](list)
        for name, own in sets.items():
            self._by_rewards[frozenset(context.config.reward_weights(own.reward_key(name)))].append(name)

    def state_dict(self) -> dict[str, float]:
        return dict(self._lowest)

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._lowest = state

    async def __call__(self, point: EvalPoint) -> EvalResult:
        played = {}
        for name, prompts in self._sets.items():
            size, sampling = self._settings[name].n_samples or 1, _sampling(self._settings[name], point.player.sampling)
            # The same seeds at every step, so that a change in the score comes from the weights.
            played[name] = [
                Group.start(p.row, p, size, sampling, derive_seed(self._seed, name, p.row)) for p in prompts.to_play()
            ]
            await point.player.play(played[name])
        # A reward that raises on every reply of the starting model is probably broken. Later, the model is.
        for names in self._by_rewards.values() if point.step == 0 else [list(played)]:
            together = [group for name in names for group in played[name]]
            if point.step == 0 or not any(group.scored for group in together):
                require_a_grade(together, f"no episode of {', '.join(names)} got a verdict from the reward.")
        metrics: dict[str, float] = {}
        for name, groups in played.items():
            metrics |= self._summarise(name, groups)
        return EvalResult(metrics, played)

    def _summarise(self, name: str, groups: list[Group]) -> dict[str, float]:
        size, rows = self._settings[name].n_samples or 1, len(self._sets[name])
        scores = Scores(groups, unplayed=size * (rows - len(groups)), lowest=self._lowest.get(name, 0.0))
        self._lowest[name] = scores.lowest
        episodes, ungraded = scores.episodes, scores.ungraded
        if ungraded:
            message = "{}: no verdict on {} of {} episodes, which count as not passed. {}"
            logger.warning(message, name, len(ungraded), len(episodes), ungraded[-1].error)
        metrics = {name: scores.mean}
        if rows > 1:
            metrics[f"{name}-stderr"] = scores.standard_error(rows)
        for term in dict.fromkeys(term for episode in episodes for term in episode.reward_terms):
            values = [episode.reward_terms[term] for episode in episodes if term in episode.reward_terms]
            metrics[f"{name}-reward/{term}"] = fmean(values)
        if scores.graded:
            metrics[f"{name}-graded_mean"] = fmean(scores.graded)
        metrics |= {
            f"{name}-truncated_ratio": fmean(episode.status == "truncated" for episode in episodes),
            f"{name}-none_reward_ratio": len(ungraded) / len(episodes),
            f"{name}-forfeited_ratio": len(scores.forfeited) / len(episodes),
            f"{name}-overlong_ratio": (rows - len(groups)) / rows,
        }
        passed = [sum(reward >= 1 for reward in group.rewards) for group in groups]
        for k in _sizes_up_to(size):
            metrics[f"{name}-pass@{k}"] = fsum(pass_at_k(size, count, k) for count in passed) / rows
        return metrics
