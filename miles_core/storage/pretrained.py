"""Reading Hugging Face models: errors that name them, their class, and how many positions they have."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from miles_core.config.adapters import ADAPTER_CONFIG, is_hub_name
from miles_core.types.errors import InputError, describe

_LIMIT_NAMES = (
    "max_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "max_target_positions",
    "n_positions",
    "seq_length",
    "model_max_length",
)


@contextmanager
def loading_model(path: str) -> Iterator[None]:
    """Turn whatever goes wrong in reading a Hugging Face model into an `InputError` that names it."""
    import transformers

    if not Path(path).is_dir() and not is_hub_name(path):
        raise InputError(f"The model {path} is neither a folder nor a hub name.")
    if Path(path).is_dir() and not (Path(path) / "config.json").is_file():
        if (Path(path) / ADAPTER_CONFIG).is_file():
            raise InputError(f"{path} is an adapter, where a whole model is needed. Merge it into its base model.")
        hint = f" The model of that run is in {Path(path) / 'hf'}." if (Path(path) / "hf").is_dir() else ""
        raise InputError(f"The model folder {path} has no config.json.{hint}")
    transformers.utils.logging.disable_progress_bar()
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"Cannot load the model {path}: {describe(error)[:600]}") from error


def model_class(architecture: Any) -> Any:
    """Return the transformers auto class that loads all of a language model, any vision tower included."""
    import transformers

    has_towers = architecture.get_text_config() is not architecture
    if has_towers and type(architecture) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if type(architecture) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(architecture, "auto_map"):
        raise InputError(f"The model {architecture.name_or_path} is a {architecture.model_type}, not a causal model.")
    return transformers.AutoModelForCausalLM


def position_limit(architecture: Any) -> int | None:
    """Return the most tokens whose log-probs do not depend on what follows them, or None for no limit."""
    stated = next(filter(None, (getattr(architecture, name, None) for name in _LIMIT_NAMES)), 0)
    if stated <= 0:
        return None
    rope = getattr(architecture, "rope_parameters", None) or {}
    by_layer_type = {name: value for name, value in rope.items() if isinstance(value, Mapping)}
    if not by_layer_type:
        return _scaled(stated, rope)
    limits = []
    for layer_type, parameters in by_layer_type.items():
        kind = parameters.get("rope_type")
        # A window never spans more than it was trained on.
        if layer_type != "sliding_attention" or kind in ("dynamic", "longrope"):
            # Gemma 3, whose form this is, states the length after its linear scaling.
            limits.append(stated if kind == "linear" else _scaled(stated, parameters))
    return min(limits, default=stated)


def _scaled(stated: int, rope: Mapping[str, Any]) -> int:
    original, factor = rope.get("original_max_position_embeddings") or stated, rope.get("factor") or 1
    match rope.get("rope_type"):
        case "linear" | "yarn":
            # Some configs state the scaled length, and others the original one.
            return max(stated, int(original * factor))
        case "longrope":
            # Past this length all positions are encoded anew, so sampled log-probs could not be reproduced.
            return min(stated, int(original))
        case _:
            # That holds for dynamic past the stated length. The factor of llama3 is not a ratio of lengths.
            return stated
