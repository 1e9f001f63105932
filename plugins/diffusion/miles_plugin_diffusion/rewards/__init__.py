"""The rewards that look at an image."""

from collections.abc import Iterator
from importlib.util import find_spec

from miles_bundled_data.sets import training_sets
from miles_bundled_data.settings import DataSettings
from miles_bundled_graders import EntrySettings
from miles_bundled_graders.providers import PROVIDERS as _BUNDLED

from miles_core import Config, Provider
from miles_plugin_diffusion.rewards import compressibility, ocr, pickscore, server

_FOR_TEXT = {"trl", *(own.name for own in _BUNDLED)} - {"none", "deterministic_random"}


def _ocr_lacks() -> list[str]:
    if all(map(find_spec, ("onnxruntime", "rapidfuzz", "rapidocr"))):
        return []
    return ["The reward ocr needs more packages: pip install 'miles-plugin-diffusion[ocr]'"]


PROVIDERS = [
    Provider(
        "pickscore",
        pickscore.PickScore,
        settings=pickscore.PickScoreSettings,
        help="How well the image fits its prompt, by PickScore or another CLIP-style model.",
    ),
    Provider(
        "ocr", ocr.OcrReward, lacks=_ocr_lacks, help="How nearly the image shows the text that its prompt quotes."
    ),
    Provider.of(compressibility.compressibility, default=False),
    Provider(
        "image_server",
        server.ImageServer,
        settings=server.ImageServerSettings,
        reads=(EntrySettings,),
        enabled_by="image_server.url",
        help="What the server at --diffusion-rm-url says of the image.",
    ),
]


def _reward_keys(config: Config) -> list[str | None]:
    """Return the key that could give each dataset a reward of its own. None stands for prompts without one."""
    keys: list[str | None] = []
    if "source" in config.providers:
        names = training_sets(config.section(DataSettings)) if config.providers["source"] == ("file",) else ()
        keys += [f"data.sets.{name}.reward" for name in names] or [None]
    for evaluator in config.providers.get("evaluator", ()):
        if evaluator == "eval_sets":
            keys += [own.reward_key(name) for name, own in config.sections[evaluator].each().items()]
        else:
            keys.append(None)
    return keys or [None]


def problems(config: Config) -> Iterator[str]:
    chosen = config.providers.get("reward", ())
    choices = "Give --rm-type pickscore, ocr, compressibility or a function's dotted path, or --diffusion-rm-url."
    in_use = {name for key in _reward_keys(config) for name in config.reward_weights(key)}
    for name in (name for name in chosen if name in _FOR_TEXT and (name != "by_row" or name in in_use)):
        # That one takes the slot when nothing else does.
        fault = "No reward of images is chosen" if name == "by_row" else f"The reward {name} would never see the image"
        yield f"{fault}. {choices}"
    if "ocr" in chosen:
        yield from _ocr_lacks()
    if "image_server" in chosen:
        config.section(server.ImageServerSettings).check()
