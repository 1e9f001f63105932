"""Which family serves a model, and whether the run's models see images. Importing it loads no torch."""

from miles_bundled_vision import IMAGE

from miles_bundled_torch.family import Family
from miles_bundled_torch.vision_families import VISION_FAMILIES
from miles_core import InputError, RunContext, loading_model


def family_of(path: str, context: RunContext) -> Family:
    """Return the last family that names the model's type, or else the generic one. The bundled ones come first."""
    import transformers

    with loading_model(path):
        model_type = transformers.PreTrainedConfig.get_config_dict(path)[0].get("model_type")
    families: list[Family] = [*(kind(None, context) for kind in VISION_FAMILIES), *context.built("family")]
    return next((own for own in reversed(families) if model_type in own.model_types), Family(None, context))


def check_attachments(kind: str, context: RunContext) -> None:
    config = context.config
    models = {"--hf-checkpoint": config.model.path, "--ref-load": config.ref.load, "--critic-load": config.critic.load}
    for flag, path in (models | {"the teacher": config.teacher.load}).items() if kind == IMAGE else ():
        if path is None:
            continue
        if not (family := family_of(path, context)).sees_images:
            known = ", ".join(name for own in VISION_FAMILIES for name in own.model_types)
            raise InputError(f"The model {path} ({flag}) is of no family that sees images. The bundled ones: {known}.")
        if family.bidirectional_images and config.providers.get("numerics"):
            raise InputError(f"Exact numerics cannot be used with images in {path}, whose attention is not causal.")
