"""A vision model's processor, which says what tokens and pixel values an image becomes."""

from __future__ import annotations

import copy
import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from miles_bundled_vision.pictures import ImageError
from miles_bundled_vision.settings import vision_settings
from miles_core import Config, InputError, loading_model

if TYPE_CHECKING:
    from PIL.Image import Image

_OF_THE_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_OF_THE_TOWER = ("patch_size", "merge_size", "temporal_patch_size", "max_image_size")
ADAPTERS_SETTINGS = "processor_kwargs.json"
"""An exported adapter has this file if it was trained with --processor-kwargs."""


def placeholder_ids(architecture: Any) -> tuple[int, ...]:
    """Return the ids that hold the places of an image or a video. They are never sampled."""
    if getattr(architecture, "vision_config", None) is None:
        return ()
    ids = {getattr(architecture, f"{kind}_token_id", None) for kind in ("image", "video")}
    return tuple(sorted(own for own in ids if own is not None and 0 <= own < architecture.get_text_config().vocab_size))


def processor_settings(config: Config) -> dict[str, Any]:
    """Return --processor-kwargs, on top of those that the starting adapter was trained with."""
    from transformers.utils import cached_file

    adapter, stored = config.lora.adapter_path, {}
    if adapter and (file := cached_file(adapter, ADAPTERS_SETTINGS, _raise_exceptions_for_missing_entries=False)):
        stored = json.loads(Path(file).read_bytes())
    return {**stored, **json.loads(json.dumps(vision_settings(config).processor_kwargs))}


@dataclass(frozen=True)
class Expansion:
    """It is what the processor writes in place of one image."""

    text: str
    span_ids: tuple[int, ...]
    """They are its tokens from the first placeholder to the last. An image in tiles has other tokens between."""
    grid: tuple[int, ...] | None
    """It is the patches in time, height and width, for a model whose positions follow them."""


class Processor:
    """It is transformers' own for the model, with --processor-kwargs, and without the video part."""

    def __init__(self, path: str, config: Config) -> None:
        import transformers

        # It is held, so that no other config gets its id.
        self._config, self._lock, trust = config, threading.Lock(), config.model.trust_remote_code
        with loading_model(path):
            architecture = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust)
        if not placeholder_ids(architecture) or type(architecture) not in transformers.PROCESSOR_MAPPING:
            raise InputError(f"The model {path} ({architecture.model_type}) takes no images.")
        self.placeholder_id: int = architecture.image_token_id
        self._settings = processor_settings(config)
        try:
            self._own = _without_video(transformers.PROCESSOR_MAPPING[type(architecture)]).from_pretrained(path)
        except Exception as error:
            raise InputError(f"Cannot load the image processor of the model {path}: {error!s:.300}") from None
        self.template_token: str = self._own.image_token
        """The chat template writes this for an image."""
        self.expansion = lru_cache(4096)(self._expansion)
        """It gives the `Expansion` of an image of a width and height, or raises `ImageError`."""
        self._apply_settings()

    def _apply_settings(self) -> None:
        from PIL import Image

        images = self._own.image_processor
        known = set(images.valid_kwargs.__annotations__) - {"return_tensors", "data_format", "input_data_format"}
        if unknown := sorted((given := vision_settings(self._config).processor_kwargs).keys() - known):
            raise InputError(f"--processor-kwargs has {unknown[0]!r}. The processor knows: {', '.join(sorted(known))}.")
        own = json.loads(images.to_json_string())
        # A processor with a height and a width has one size, which is the tower's.
        for name in sorted(given.keys() & {*_OF_THE_TOWER, *["size"] * ("height" in own.get("size", ()))}):
            if self._settings[name] != own.get(name):
                raise InputError(f"--processor-kwargs cannot change {name}: the vision tower needs {own.get(name)}.")
        if not self._settings:
            return
        try:
            # As an export's file gives them. In a call, Qwen's ignores a max_pixels that has no min_pixels.
            self._own.image_processor = type(images).from_dict(images.to_dict() | copy.deepcopy(self._settings))
            self._call(Image.new("RGB", (64, 64)))
        except Exception as error:
            raise InputError(f"The processor cannot work with --processor-kwargs: {error!s:.300}") from None

    def _call(self, picture: Image) -> Mapping[str, Any]:
        # Gemma's processor has defaults of its own for these, which would win over the image processor's.
        settings = vars(self._own.image_processor).items()
        overriding = {name: own for name, own in settings if "pan_and_scan" in name and own is not None}
        options = {"add_special_tokens": False, "return_tensors": "pt"} | overriding
        # A tokenizer must not be called from two threads at once.
        with self._lock:
            inputs: Mapping[str, Any] = self._own(text=[self.template_token], images=[[picture]], **options)
        return inputs

    def _expansion(self, size: tuple[int, int]) -> Expansion:
        from PIL import Image

        try:
            inputs = self._call(Image.new("RGB", size))
        except ValueError as error:
            raise ImageError(f"has {size[0]} x {size[1]} pixels, which the processor refuses: {error}") from None
        token_ids = inputs["input_ids"][0].tolist()
        places = [place for place, own in enumerate(token_ids) if own == self.placeholder_id]
        text = self._own.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        grid = tuple(inputs["image_grid_thw"][0].tolist()) if "image_grid_thw" in inputs else None
        return Expansion(text, tuple(token_ids[places[0] : places[-1] + 1]), grid)

    def pixels(self, picture: Image) -> dict[str, Any]:
        """Return the tensors that the model's `get_image_features` takes."""
        return {name: own for name, own in self._call(picture).items() if name not in _OF_THE_TEXT}

    def unscaled_pixels(self, picture: Image) -> dict[str, Any]:
        """Return them resized but still from 0 to 255, for an engine that does the rest. Any thread may call it."""
        return dict(self._own.image_processor([picture], do_rescale=False, do_normalize=False, return_tensors="pt"))


_in_use: WeakValueDictionary[tuple[int, str], Processor] = WeakValueDictionary()


def processor_of(path: str, config: Config) -> Processor:
    """Return one that the run's parts in this process share, so that each size is worked out once."""
    return _in_use.get(key := (id(config), path)) or _in_use.setdefault(key, Processor(path, config))


def _without_video(kind: Any) -> Any:
    """A video processor needs torchvision."""
    attributes = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: attributes)})
