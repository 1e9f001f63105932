"""Language models: their tokenizer and limits, their chat format, and the files beside their weights."""

from miles_bundled_vision import VisionSettings

from miles_bundled_language.kind import LanguageModel
from miles_bundled_language.renderer import ChatTemplate
from miles_core import Config, InputError, Provider, hookimpl


@hookimpl
def miles_model() -> list[Provider]:
    return [
        Provider(
            "language",
            LanguageModel,
            slot="model",
            reads=(VisionSettings,),
            default=True,
            help="A Hugging Face causal model, with or without a vision tower.",
        ),
        Provider("chat_template", ChatTemplate, slot="renderer", default=True, help="The model's own chat template."),
    ]


@hookimpl
def miles_check_config(config: Config) -> None:
    if "engine" in config.providers and config.providers["model"] == ("language",) and config.model.path is None:
        raise InputError("No model is chosen. Give --hf-checkpoint, or try `miles train quickstart`.")
