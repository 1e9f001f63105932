"""Signs that a run is going wrong, each said once, with what to do about it."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from statistics import fmean, median

from loguru import logger

from miles_core import Config, Event, Group, GroupsCollected, StepFinished, describe_rewards

# In steps. One odd step is no symptom.
_SHORT, _LONG = 5, 10
# For each measure of the log-prob gap: what rounding explains, and what is too much even if it never grew.
_GAP_LIMITS = {"train/train_rollout_logprob_abs_diff": (0.01, 0.1), "weights/probe_logprob_max_diff": (0.1, 0.5)}


class History:
    """This is the first and the latest values of each metric, since this process started."""

    def __init__(self) -> None:
        self._first: dict[str, list[float]] = defaultdict(list)
        self._latest: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_LONG))

    def add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._latest[name].append(value)
            if len(self._first[name]) < _SHORT:
                self._first[name].append(value)

    def at_first(self, name: str) -> float:
        return median(self._first[name])

    def latest(self, name: str, steps: int) -> list[float]:
        """It is empty until there are that many."""
        values = list(self._latest[name])
        return values[-steps:] if len(values) >= steps else []


def replies_cut_off(history: History, config: Config) -> str | None:
    shares = history.latest("rollout/truncated_ratio", _SHORT)
    # A model that is learning to stop needs no help.
    if not shares or min(shares) <= 0.5 or shares[-1] < shares[0] - 0.1:
        return None
    return (
        f"Most replies are cut off: {fmean(shares):.0%} in the last {_SHORT} steps, so the reward sees them "
        f"unfinished. Raise --rollout-max-response-len (now {config.rollout.max_response_len}) if the context has "
        "room. If the model never stops, check --apply-chat-template and --rollout-stop."
    )


def logprob_gap(history: History, config: Config) -> str | None:
    for name, (rounding, too_much) in _GAP_LIMITS.items():
        if not (gaps := history.latest(name, _SHORT)):
            continue
        first, now = history.at_first(name), median(gaps)
        has_grown = now > max(3 * first, rounding)
        if has_grown or now > too_much:
            state = f"has grown from {first:.2g} to {now:.2g}" if has_grown else f"is {now:.2g}"
            return (
                f"The log-prob gap between engine and trainer {state} ({name}), so the trainer is not learning from "
                "the policy that sampled. Check that weights arrive, with --check-weight-update-equal. If they do, "
                "correct for the gap with --use-tis, lower --lr, or narrow it with --dtype float32."
            )
    return None


def entropy_collapse(history: History, config: Config) -> str | None:
    if not (entropies := history.latest("rollout/entropy", _SHORT)):
        return None
    first, now = history.at_first("rollout/entropy"), median(entropies)
    if now >= min(first / 10, 0.1):
        return None
    return (
        f"Entropy has collapsed, from {first:.2g} to {now:.2g} nats a token, so the model has all but stopped "
        "exploring. Unless it has learnt the task, go back to an earlier checkpoint and lower --lr, or raise "
        f"{'--eps-clip-high or ' * (config.updates_per_step > 1)}--entropy-coef, or add --use-kl-loss with "
        "--kl-loss-coef."
    )


def starved_trainer(history: History, config: Config) -> str | None:
    waited = sum(history.latest("perf/rollout_seconds", _LONG))
    seconds = sum(history.latest("perf/step_seconds", _LONG))
    idle = history.latest("perf/engine_idle_ratio", _LONG)
    if not idle or waited < max(30, 0.8 * seconds) or config.debug.rollout_only or config.train_only:
        return None
    engine_waits = fmean(idle) > 0.5
    if config.rollout.max_staleness == 0 or config.providers["schedule"] in (("sync",), ("partial",)):
        # Taking turns, the trainer waits for the engine by design.
        if not engine_waits:
            return None
        advice = "Speed those up, or overlap them with training: --plugin fully_async, --max-weight-staleness 2."
    elif engine_waits:
        advice = "Let more of them run: raise --max-weight-staleness, and --async-max-concurrent-samples if it is set."
    else:
        advice = "The engine is the limit: give it more GPUs or threads, or lower --rollout-max-response-len."
    cause = f"The engine was idle for {fmean(idle):.0%}, so episodes wait on tools or rewards. " * engine_waits
    return f"The trainer is starved: it waited for {waited / seconds:.0%} of the last {_LONG} steps. {cause}{advice}"


class Warnings:
    def __init__(self, config: Config) -> None:
        self._config, self._history = config, History()
        chosen = config.providers
        self._watches_rewards = chosen["reward"] != ("none",) and chosen["objective"] != ("sft_loss",)
        self._unsaid: list[Callable[[History, Config], str | None]] = [replies_cut_off] * self._watches_rewards
        self._unsaid += [logprob_gap, entropy_collapse, starved_trainer]
        self._flat_steps = 0

    def __call__(self, event: Event) -> None:
        if isinstance(event, GroupsCollected) and self._watches_rewards:
            self._check_rewards(event.step, event.groups)
        elif isinstance(event, StepFinished):
            self._history.add(event.metrics)
            for symptom in list(self._unsaid):
                if message := symptom(self._history, self._config):
                    self._unsaid.remove(symptom)
                    logger.warning("{}", message)

    def _check_rewards(self, step: int, groups: list[Group]) -> None:
        rewards = [reward for group in groups for reward in group.rewards]
        all_equal = len(rewards) > 1 and len(set(rewards)) == 1
        if step == 1 and all_equal:
            logger.warning("Every reward of the first step is the same. Check the reward. {}", describe_rewards(groups))
        # Groups of one are compared with each other, or with a critic.
        is_flat = all(len(set(group.rewards)) == 1 for group in groups) if len(rewards) > len(groups) else all_equal
        self._flat_steps = self._flat_steps + 1 if is_flat else 0
        if self._flat_steps == _LONG:
            self._watches_rewards = False
            logger.warning(
                "For {} steps no episode has had another reward than the rest of its group, so the reward teaches "
                "nothing. Check it with `miles score`. If it is right, the prompts are too easy or too hard: change "
                "them, or raise --n-samples-per-prompt or --rollout-temperature. {}",
                _LONG,
                describe_rewards(groups),
            )
