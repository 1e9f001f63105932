"""Rewards and filters, with the signatures and the `Sample` of upstream Miles."""

import enum
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from miles_bundled_graders import EntrySettings
from miles_bundled_schedules import no_failures, nonzero_std
from miles_bundled_vision import Images, digests_of

from miles_bundled_functions.user_function import Arguments, Signature
from miles_core import Config, Episode, Filter, Group, InputError, Refusal, RunContext, awaited, setting

_REWARD = Signature("--custom-rm-path", ("args", "sample"))
_FILTER = Signature("--dynamic-sampling-filter-path", ("args", "samples"))
# Where a reward that is a dict stays, as upstream filters read it from `sample.reward`.
_WHOLE_RESULT = "custom_rm"
_UPSTREAM_FILTERS = {"check_reward_nonzero_std": nonzero_std, "check_no_aborted": no_failures}


@dataclass(frozen=True)
class CustomRewardSettings:
    """The reward `custom_rm`: your own function."""

    path: str | None = setting(
        None, "A plain or async `fn(args, sample)`.", flag="--custom-rm-path", kind="dotted_path"
    )
    by_group: bool = setting(False, "Pass the list of a group's samples, and take a list back.", flag="--group-rm")


@dataclass(frozen=True)
class CustomFilterSettings:
    """The filter `custom_filter`: your own function."""

    path: str | None = setting(
        None,
        "A `fn(args, samples)` that returns a bool, or an object with `keep` and `reason`.",
        flag="--dynamic-sampling-filter-path",
        kind="dotted_path",
    )


class Sample:
    """An episode under upstream's field names."""

    class Status(enum.StrEnum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    def __init__(self, episode: Episode, group_size: int, images: Images) -> None:
        # A sample of text holds nothing of the run, so that it stays cheap to pickle.
        self._open_images = partial(images.of, episode) if digests_of(episode) else None
        segment = episode.segments[-1]
        self.prompt, self.label, self.metadata = episode.prompt.text, episode.label, episode.metadata
        self.response, self.reward, self.status = episode.response, episode.reward, self.Status(episode.status)
        self.answer, self.messages, self.dataset = episode.answer, episode.messages, episode.prompt.dataset
        self.group_index, self.index = episode.group, episode.group * group_size + episode.index
        self.tokens, self.response_length = segment.prompt_ids + segment.response_ids, len(segment.response_ids)
        self.loss_mask, self.rollout_log_probs = list(segment.loss_mask), list(segment.logprobs)
        self.effective_response_length = sum(segment.loss_mask)
        self.weight_versions = [str(version) for version in dict.fromkeys(segment.versions)]
        self._reward_value = episode.reward
        if episode.reward is not None:
            self.reward = episode.metadata.get(_WHOLE_RESULT, episode.reward)

    @cached_property
    def multimodal_inputs(self) -> dict[str, Any] | None:
        """It holds the Pillow images that the model saw, which are opened only now."""
        return {"images": self._open_images(), "videos": None} if self._open_images else None

    def get_reward_value(self, args: Arguments) -> float | None:
        return self._reward_value

    def __getattr__(self, name: str) -> Any:
        """An episode that makes something other than text, such as an image, has its fields in `metadata["output"]`."""
        if name.startswith("generated_") and "output" in self.metadata:
            return getattr(self.metadata["output"], name)
        raise AttributeError(f"A sample has no {name}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "remove_sample" or (name == "loss_mask" and name in vars(self)):
            raise InputError(f"Setting sample.{name} would have no effect. To leave a sample out, return None.")
        super().__setattr__(name, value)


def _sample_maker(context: RunContext) -> Callable[[Episode], Sample]:
    return partial(Sample, group_size=context.config.rollout.n_samples, images=Images(context))


class CustomReward:
    def __init__(self, settings: CustomRewardSettings, context: RunContext) -> None:
        self._function, self._entry = _REWARD.bind(settings.path, context), context.config.section(EntrySettings)
        self._sample = _sample_maker(context)
        if settings.by_group:
            self.score_group = self._score_group

    async def __call__(self, episode: Episode) -> Any:
        return self._pick(episode, await awaited(self._function(self._sample(episode))))

    async def _score_group(self, episodes: Sequence[Episode]) -> Any:
        samples = list(map(self._sample, episodes))
        given = list(samples)
        results = await awaited(self._function(given))
        if isinstance(results, Mapping | Set):
            return results  # For the core to refuse.
        # As upstream, rewards follow the list's order after the call.
        by_sample = dict(zip(given, results, strict=True))
        return [self._pick(episode, by_sample[sample]) for episode, sample in zip(episodes, samples, strict=True)]

    def _pick(self, episode: Episode, result: Any) -> Any:
        if isinstance(result, dict):
            episode.metadata[_WHOLE_RESULT] = result
        return self._entry.pick(result)


def custom_filter(settings: CustomFilterSettings, context: RunContext) -> Filter:
    if own := _own_version_of(settings.path):
        return own
    function, sample = _FILTER.bind(settings.path, context), _sample_maker(context)

    async def judge(group: Group) -> Refusal | None:
        result = await awaited(function(list(map(sample, group.scored))))
        if isinstance(result, Refusal):
            return result
        keep, reason = getattr(result, "keep", result), getattr(result, "reason", None)
        if keep not in (True, False):
            raise TypeError(f"{settings.path} returned {result!r:.80}, not a bool or an object with `keep`")
        return None if keep else Refusal(str(reason or (settings.path or "").rpartition(".")[2]))

    return judge


def _own_version_of(path: str | None) -> Callable[[Group], Refusal | None] | None:
    """Launch scripts name upstream's own filters by their paths."""
    module, _, name = (path or "").rpartition(".")
    return _UPSTREAM_FILTERS.get(name) if module.startswith("miles.") else None


def check_functions(config: Config) -> None:
    if "custom_rm" in config.sections:
        _REWARD.load(config.section(CustomRewardSettings).path)
    if "custom_filter" in config.sections and not _own_version_of(path := config.section(CustomFilterSettings).path):
        _FILTER.load(path)
