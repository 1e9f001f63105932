"""The observer `gallery`: sample images by step, in the run's `images/`, where `miles report` finds them."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from miles_core import EvalFinished, Event, Group, GroupsCollected, RunContext, RunStarted, setting
from miles_plugin_diffusion.output import OUTPUT, Output, generated_image

_INDEX = "index.json"
_PER_PROMPT, _MOST_STEPS = 4, 100
# Images are scaled down to the first side. Those up to the second are kept exactly, as JPEG would blur them.
_LONGEST_SIDE, _LOSSLESS_SIDE = 512, 128


@dataclass(frozen=True)
class GallerySettings:
    """The observer `gallery`."""

    prompts: int = setting(
        4,
        "Prompts whose images are kept, of each step and of each evaluation set. 0 keeps none.",
        flag="--diffusion-log-images",
        minimum=0,
    )
    max_mib: float = setting(
        256.0, "Beyond this size of images/, its steps are thinned out.", flag="--diffusion-log-max-mib", above=0
    )
    section: ClassVar[str] = "gallery"


def _steps_in(folder: Path) -> dict[int, Path]:
    return dict(sorted((int(own.name[5:]), own) for own in folder.glob("step-*") if own.name[5:].isdecimal()))


class Gallery:
    def __init__(self, settings: GallerySettings, context: RunContext) -> None:
        self._settings, self._origin = settings, context.config.run.load
        self._kept: dict[int, tuple[bool, int]] = {}
        """For each step that has a folder, it says whether that holds an evaluation, and how many bytes."""

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._start(event)
        elif isinstance(event, GroupsCollected):
            self._write(event.step, {None: event.groups})
        elif isinstance(event, EvalFinished):
            self._write(event.step, dict(event.groups.items()))

    def _start(self, event: RunStarted) -> None:
        """Go back to the checkpoint, as the logs do. A branch takes the images up to there from its origin."""
        self._folder = event.folder / "images"
        is_branch = event.step > 0 and self._origin and not Path(self._origin).samefile(event.folder)
        for step, folder in _steps_in(self._folder).items():
            if step > event.step or not event.step or not (folder / _INDEX).exists():
                shutil.rmtree(folder)
        for step, folder in _steps_in(Path(self._origin or "", "images")).items() if is_branch else ():
            if step <= event.step and (folder / _INDEX).exists():
                shutil.copytree(folder, self._folder / folder.name, dirs_exist_ok=True)
        for step in _steps_in(self._folder):
            self._note(step)

    def _folder_of(self, step: int) -> Path:
        return self._folder / f"step-{step:06d}"

    def _index(self, step: int) -> list[dict[str, Any]]:
        file = self._folder_of(step) / _INDEX
        return list(json.loads(file.read_bytes())) if file.exists() else []

    def _note(self, step: int) -> None:
        size = sum(file.stat().st_size for file in self._folder_of(step).iterdir())
        self._kept[step] = any(own["set"] is not None for own in self._index(step)), size

    def _write(self, step: int, sets: dict[str | None, list[Group]]) -> None:
        folder = self._folder_of(step)
        # After a resume, an evaluation of this step may be there already.
        entries = [own for own in self._index(step) if own["set"] not in sets]
        for name, groups in sets.items():
            for episode in (episode for group in self._followed(groups) for episode in group.episodes[:_PER_PROMPT]):
                if isinstance(episode.metadata.get(OUTPUT), Output):
                    image = generated_image(episode)
                    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
                    file = f"{len(entries):03d}.{'jpg' if max(image.size) > _LOSSLESS_SIDE else 'png'}"
                    folder.mkdir(parents=True, exist_ok=True)
                    image.save(folder / file, quality=90)
                    entries.append({"file": file, "prompt": episode.prompt.text, "reward": episode.reward, "set": name})
        if entries:
            (scratch := folder / f".partial-{_INDEX}").write_text(json.dumps(entries))
            scratch.replace(folder / _INDEX)
            self._note(step)
            self._thin_out()

    def _followed(self, groups: Iterable[Group]) -> list[Group]:
        """The first rows are the same at each evaluation, and come back in each epoch of training."""
        by_row = {(group.prompt.row, group.prompt.dataset or ""): group for group in groups}
        return [by_row[row] for row in sorted(by_row)[: self._settings.prompts]]

    def _thin_out(self) -> None:
        """Drop the steps whose neighbours are closest, so that the rest cover the run. Evaluations go last."""
        most = self._settings.max_mib * 2**20
        while len(self._kept) > _MOST_STEPS or sum(size for _, size in self._kept.values()) > most:
            steps = sorted(self._kept)
            inner = zip(steps, steps[1:], steps[2:], strict=False)
            costs = [(self._kept[own][0], after - before, own) for before, own, after in inner]
            step = min(costs)[2] if costs else steps[0]
            del self._kept[step]
            shutil.rmtree(self._folder_of(step))
