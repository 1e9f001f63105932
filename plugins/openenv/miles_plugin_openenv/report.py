"""What the episodes met with between two steps."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean

from loguru import logger

from miles_core import Episode, is_outage
from miles_plugin_openenv.errors import InvalidAction
from miles_plugin_openenv.session import RefusedAction


class Report:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._has_warned = False

    def add_seconds(self, phase: str, seconds: float) -> None:
        self._values[f"perf/openenv/{phase}_seconds"].append(seconds)

    def add_episode(self, ending: str, turns: int) -> None:
        self.counts[f"ended/{ending}"] += 1
        self._values["rollout/openenv/turns"].append(turns)

    def add_invalid_action(self, error: InvalidAction) -> None:
        self.counts["invalid_actions"] += 1
        if isinstance(error, RefusedAction) and not self._has_warned:
            self._has_warned = True
            logger.warning("The server refused an action, which counts against the agent. {}", error)

    @contextmanager
    def counting_failures(self, episode: Episode) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            episode.metadata["ending"] = ending = (
                "error" if episode.sampled_tokens and not is_outage(error) else "no_verdict"
            )
            self.counts[f"ended/{ending}"] += 1
            raise

    def take(self, sandboxes: Mapping[str, int]) -> dict[str, float]:
        metrics = {name: fmean(values) for name, values in self._values.items()}
        metrics |= {f"rollout/openenv/{name}": count for name, count in self.counts.items()}
        self.counts.clear()
        self._values.clear()
        # Under perf/, as they depend on timing and start again at a resume.
        return metrics | {f"perf/openenv/sandboxes_{name}": count for name, count in sandboxes.items()}
