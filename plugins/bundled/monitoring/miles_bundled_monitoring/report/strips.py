"""The images that a run made for each prompt, by step. Any plugin may write them to `images/`."""

import json
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from miles_bundled_monitoring.report.choice import spread, with_extremes
from miles_bundled_monitoring.report.content import shortened
from miles_bundled_monitoring.report.thumbnails import Thumbnails
from miles_bundled_monitoring.run_files import by_step
from miles_core import InputError

_MOST_PROMPTS, _MOST_STEPS, _MOST_OF_A_STEP = 16, 10, 4

Listed = dict[str, Any]


def choose_strips(folder: Path, last_step: int, thumbnails: Thumbnails) -> dict[str, Any]:
    """Take prompts from each set in turn, and first those that have images at the most steps."""
    # Later steps are still going on, or were undone by a resume.
    folders = {step: path for step, path in by_step(folder / "images", "").items() if step <= last_step}
    sets: dict[str | None, dict[str, dict[int, list[Listed]]]] = defaultdict(lambda: defaultdict(dict))
    for step, path in folders.items():
        for image in _index(path / "index.json"):
            sets[image.get("set")][image["prompt"]].setdefault(step, []).append(image)

    def strip(name: str | None, prompt: str) -> dict[str, Any]:
        steps = sets[name][prompt]
        cells = [_cell(step, steps[step], folders[step], thumbnails) for step in spread(list(steps), _MOST_STEPS)]
        return {"set": name, "prompt": shortened(prompt, 1000), "stepCount": len(steps), "steps": cells}

    names = sorted(sets, key=lambda name: name is None)
    ranked = [[(name, prompt) for prompt in _most_seen_first(sets[name])] for name in names]
    in_turn = [key for key in chain.from_iterable(zip_longest(*ranked)) if key]
    chosen = sorted(in_turn[:_MOST_PROMPTS], key=lambda key: names.index(key[0]))
    return {"promptCount": len(in_turn), "prompts": [strip(*key) for key in chosen]}


def _most_seen_first(prompts: dict[str, dict[int, list[Listed]]]) -> list[str]:
    return sorted(prompts, key=lambda prompt: (-len(prompts[prompt]), -max(prompts[prompt])))


def _cell(step: int, images: list[Listed], folder: Path, thumbnails: Thumbnails) -> dict[str, Any]:
    shown = [
        {
            "part": thumbnails.add_file(folder, image["file"]),
            "reward": None if image.get("reward") is None else f"{image['reward']:.4g}",
        }
        for image in with_extremes(images, [image.get("reward") for image in images], _MOST_OF_A_STEP)
    ]
    return {"step": step, "count": len(images), "images": shown}


def _index(path: Path) -> list[Listed]:
    try:
        images = json.loads(path.read_bytes(), parse_int=float)
    except (FileNotFoundError, NotADirectoryError):
        # It is written after its images.
        return []
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Mend or remove it.") from None
    if not isinstance(images, list):
        raise InputError(f"{path} is not a list of images. Mend or remove it.")
    for number, image in enumerate(images, 1):
        if cause := _fault(image):
            raise InputError(f"{path}, entry {number}: {cause}. Mend or remove that entry.")
    return images


def _fault(image: Any) -> str | None:
    if not isinstance(image, dict) or not all(isinstance(image.get(key), str) for key in ("file", "prompt")):
        return "it is not an object with texts as its file and prompt"
    if (name := image["file"]) in ("", "..") or Path(name).name != name or not name.isprintable():
        return f"its file {name!r:.80} is not a plain name in the index's own folder"
    if not isinstance(image.get("reward"), float | None):
        return "its reward is neither a number nor null"
    return None if isinstance(image.get("set"), str | None) else "its set is neither a text nor null"
