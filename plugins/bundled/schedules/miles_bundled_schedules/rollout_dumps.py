"""Saving a step's groups as JSON Lines, and training from such files."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from miles_bundled_data import read_rows

from miles_core import (
    EvalFinished,
    Event,
    Group,
    GroupsCollected,
    InputError,
    MilesError,
    Rollouts,
    RunContext,
    setting,
)

_PLACEHOLDER = "{rollout_id}"
# Beside the files, so that they can be replayed without the run that wrote them.
_BLOBS = "blobs"


@dataclass(frozen=True)
class DumpSettings:
    """The observer `dump`."""

    path: str | None = setting(
        None,
        "Write each step's groups here. {rollout_id} becomes the step less one, or eval_STEP.",
        flag="--save-debug-rollout-data",
        kind="output_path",
    )


def _digests(groups: list[Group]) -> set[str]:
    segments = (segment for group in groups for episode in group.episodes for segment in episode.segments)
    return {attachment.digest for segment in segments for attachment in segment.attachments}


class DumpWriter:
    def __init__(self, settings: DumpSettings, context: RunContext) -> None:
        self._template, self._blobs = settings.path or "", context.blobs
        if _PLACEHOLDER not in self._template:
            raise InputError(
                f"--save-debug-rollout-data needs {_PLACEHOLDER} in its path, or each step overwrites the last."
            )
        try:
            Path(self._template.partition(_PLACEHOLDER)[0] + "0").parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write to --save-debug-rollout-data {self._template}: {error}") from None

    def __call__(self, event: Event) -> None:
        if isinstance(event, GroupsCollected):
            self._write(str(event.step - 1), event.groups)
        elif isinstance(event, EvalFinished) and event.groups:
            self._write(f"eval_{event.step}", [group for groups in event.groups.values() for group in groups])

    def _write(self, rollout_id: str, groups: list[Group]) -> None:
        path = Path(self._template.replace(_PLACEHOLDER, rollout_id))
        # A file that was cut short between two lines would be replayed as a smaller step.
        scratch = path.with_name(f".partial-{path.name}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            for digest in _digests(groups):
                if not (blob := path.parent / _BLOBS / digest).exists():
                    blob.parent.mkdir(exist_ok=True)
                    scratch.write_bytes(self._blobs.get(digest))
                    scratch.replace(blob)
            scratch.write_text("".join(json.dumps(group.to_dict(), default=repr) + "\n" for group in groups))
            scratch.replace(path)
        except OSError as error:
            with suppress(OSError):
                scratch.unlink()
            raise MilesError(f"Cannot write {path}: {error.strerror}.") from None


class ReplaySchedule:
    def __init__(self, settings: None, context: RunContext) -> None:
        if context.config.debug.load_rollout_data is None:
            raise InputError("The schedule replay needs --load-debug-rollout-data.")
        self._template, self._context = context.config.debug.load_rollout_data, context
        if context.config.run.load is None:
            self._read(1)

    async def collect(self, rollouts: Rollouts, step: int) -> list[Group]:
        return [rollouts.adopt(group) for group in self._read(step)]

    def _read(self, step: int) -> list[Group]:
        groups = []
        temperature = self._context.config.rollout.temperature
        for row in read_rows(path := self._template.replace(_PLACEHOLDER, str(step - 1))):
            try:
                groups.append(Group.from_dict(row.fields))
                for episode in groups[-1].scored:
                    if (used := episode.sampling.temperature) != temperature:
                        raise InputError(f"{row.origin} is from --rollout-temperature {used}, not {temperature}.")
                    tokens = [token for own in episode.segments for token in own.prompt_ids + own.response_ids]
                    if tokens and not 0 <= min(tokens) <= max(tokens) < self._context.model.vocab_size:
                        raise InputError(f"{row.origin} holds tokens outside this model's vocabulary.")
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise InputError(f"{row.origin} is not a group from --save-debug-rollout-data: {error!r}") from None
        for digest in _digests(groups):
            blob = Path(path).parent / _BLOBS / Path(digest).name
            if not blob.is_file() or self._context.blobs.put(blob.read_bytes()) != digest:
                raise InputError(f"{path} needs the attachment {blob}, which is missing or damaged.")
        return groups
