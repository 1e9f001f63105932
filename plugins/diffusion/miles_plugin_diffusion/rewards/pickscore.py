"""The reward `pickscore`: the logit of a model that compares an image with a text, as CLIP and SigLIP do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from miles_bundled_torch.in_process import compute

from miles_core import Episode, InputError, NoVerdict, RunContext, loading_model, setting
from miles_plugin_diffusion.output import generated_image


@dataclass(frozen=True)
class PickScoreSettings:
    """The reward `pickscore`."""

    model_path: str = setting("yuvalkirstain/PickScore_v1", "A CLIP-style model.", kind="input_path")
    processor_path: str | None = setting(None, "Its tokenizer and image processor. Unset: its own.", kind="input_path")
    divisor: float = setting(26.0, "The logit is divided by this, which brings PickScore's to about 0 to 1.", above=0)
    device: str | None = setting(None, "cpu, cuda or cuda:N. Unset: --device.")


class PickScore:
    def __init__(self, settings: PickScoreSettings, context: RunContext) -> None:
        import torch
        import transformers
        from miles_bundled_torch.placement import choose_device

        config, path, self._divisor = context.config, settings.model_path, settings.divisor
        device = choose_device(
            replace(config, model=replace(config.model, device=settings.device or config.model.device))
        )
        with loading_model(path):
            model, report = transformers.AutoModel.from_pretrained(path, dtype=torch.float32, output_loading_info=True)
            if not hasattr(model, "logit_scale") or report["missing_keys"]:
                raise InputError(f"--pickscore-model-path {path} is not a whole model that compares images with texts.")
            self._processor = transformers.AutoProcessor.from_pretrained(settings.processor_path or path)
        self._model = model.to(device)

    async def score_group(self, episodes: Sequence[Episode]) -> list[float]:
        return await compute(self._score, episodes)

    def _score(self, episodes: Sequence[Episode]) -> list[float]:
        import torch

        # Padded in full, since SigLIP reads the last position.
        length = self._model.config.text_config.max_position_embeddings
        inputs = self._processor(
            text=[episodes[0].prompt.text],
            images=list(map(generated_image, episodes)),
            padding="max_length",
            truncation=True,
            max_length=length,
            return_tensors="pt",
        )
        try:
            with torch.no_grad():
                logits = self._model(**inputs.to(self._model.device)).logits_per_image[:, 0]
        except torch.OutOfMemoryError as error:
            raise NoVerdict("the device has no memory left for the reward. See --pickscore-device") from error
        return list((logits / self._divisor).tolist())
