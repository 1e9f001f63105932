"""The reward `ocr`, through RapidOCR, whose package holds its models."""

import re
import threading

from miles_core import Episode, NoVerdict, Prompt, RunContext, in_own_thread
from miles_plugin_diffusion.output import generated_image

_QUOTED = re.compile(r'["\u201c]([^"\u201c\u201d]*)["\u201d]')


def _folded(text: str) -> str:
    return "".join(text.casefold().split())


def wanted_text(prompt: Prompt) -> str:
    """Return the row's label, or else the first text that its prompt has in double quotes."""
    if prompt.label is not None and (label := _folded(str(prompt.label))):
        return label
    if quoted := next(filter(None, map(_folded, _QUOTED.findall(prompt.text))), None):
        return quoted
    raise ValueError("it has no label, and its prompt has no text in double quotes")


def likeness(found: str, wanted: str) -> float:
    """Return 1 less the edit distance for each wanted character. Other text around the wanted one costs nothing."""
    from rapidfuzz.distance import Levenshtein

    return 1.0 if wanted in found else max(0.0, 1 - Levenshtein.distance(found, wanted) / len(wanted))


class OcrReward:
    def __init__(self, settings: None, context: RunContext) -> None:
        from rapidocr import RapidOCR

        # Text that is upside down is not turned, and so earns nothing.
        self._reader = RapidOCR(params={"Global.log_level": "error", "Global.use_cls": False})
        self._reading = threading.Lock()

    def check_prompt(self, prompt: Prompt) -> None:
        wanted_text(prompt)

    async def __call__(self, episode: Episode) -> float:
        return await in_own_thread(self._score, episode)

    def _score(self, episode: Episode) -> float:
        with self._reading:
            try:
                result = self._reader(generated_image(episode))
            except MemoryError as error:
                raise NoVerdict("there is no memory left to read the image") from error
        return likeness(_folded("".join(getattr(result, "txts", None) or ())), wanted_text(episode.prompt))
