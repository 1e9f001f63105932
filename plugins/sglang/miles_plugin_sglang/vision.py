"""Which models and servers see an image as the trainer does. Importing it loads no torch."""

import json
from collections.abc import Mapping
from typing import Any

from miles_bundled_vision import processor_settings

from miles_core import Config, InputError, RunContext
from miles_plugin_sglang.starting_model import architecture_of

_SEEING = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_FAULTS = {
    "gemma3": "its vision tower has another activation than the model's, and only one of its attention backends lets "
    "an image's tokens see each other",
    "idefics3": "it has no such model",
}
# The run resizes each picture before it sends it.
_OF_RESIZING = ("do_resize", "size", "min_pixels", "max_pixels", "resample")
_PREPROCESS_CACHE_MIB = 256
_UNFIT = {
    "rl_on_policy_target": "gives an image's tokens the positions of text",
    "enable_token_space_processor": "processes images in another way",
    "language_only": "leaves images to a tower that gets no weights",
    "language_model_only": "loads no vision tower",
}


def check_attachments(kind: str, context: RunContext) -> None:
    if (model_type := context.model.model_type) not in _SEEING:
        fault = _FAULTS.get(model_type, f"the run can give images only to {', '.join(_SEEING)}")
        raise InputError(
            f"SGLang cannot be used with images in {context.model.path} ({model_type}): {fault}. "
            "Use the built-in engine."
        )
    tower = architecture_of(context).vision_config
    if model_type.startswith("qwen3_5") and getattr(tower, "deepstack_visual_indexes", None) != []:
        raise InputError(
            f"SGLang would add layers to the vision tower of {context.model.path} that it has no weights for. "
            'Put "deepstack_visual_indexes": [] into the vision_config of its config.json.'
        )


def image_options(context: RunContext) -> dict[str, object]:
    """Return the options that a server needs for images. They change nothing for text."""
    if context.model.model_type not in _SEEING:
        return {}
    return {
        "mm-process-config": {"image": _processing(context.config)},
        # Only with this cache does Qwen3.5's processor never decode the prompt, and know an image by its file.
        "mm-preprocess-cache-size-mb": _PREPROCESS_CACHE_MIB,
        # Or the tower, in a CUDA graph, interpolates its position embeddings otherwise than transformers.
        "enable-precise-embedding-interpolation": True,
    }


def _processing(config: Config) -> dict[str, object]:
    given = processor_settings(config)
    return {name: own for name, own in given.items() if name not in _OF_RESIZING} | {"do_resize": False}


def check_server(url: str, info: Mapping[str, Any], config: Config) -> None:
    """Refuse a server whose options would show the model other images than the trainer does."""
    for name in filter(info.get, _UNFIT):
        flag = f"--{name.replace('_', '-')}"
        raise InputError(
            f"The SGLang server at {url} cannot take images, as it runs with {flag}, which {_UNFIT[name]}."
        )
    processing = _processing(config)
    if not (
        (info.get("mm_process_config") or {}).get("image") == processing
        and info.get("mm_preprocess_cache_size_mb")
        and info.get("enable_precise_embedding_interpolation")
    ):
        raise InputError(
            f"The SGLang server at {url} would not see images as the trainer does. It needs --mm-process-config "
            f"'{json.dumps({'image': processing})}' --mm-preprocess-cache-size-mb {_PREPROCESS_CACHE_MIB} "
            "--enable-precise-embedding-interpolation."
        )
