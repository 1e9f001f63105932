"""The kind of model `language`: a Hugging Face causal model with its tokenizer."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loguru import logger
from miles_bundled_vision import processor_settings

from miles_bundled_language import exports
from miles_bundled_language.files import defining_files
from miles_bundled_language.info import LanguageInfo, load_tokenizer
from miles_core import InputError, ModelKind, ModelSource, RunContext, Sampling, loading_model, position_limit

if TYPE_CHECKING:
    from torch import Tensor

# A working model's logits lie within hundreds of each other.
_WIDEST_LOGIT_GAP = 1e4
# Above that of a uniform choice from any real vocabulary.
_UNIFORM_LOGPROB = -5.0


class LanguageModel(ModelKind):
    def __init__(self, settings: None, context: RunContext) -> None:
        super().__init__(settings, context)
        self._context = context

    @cached_property
    def _info(self) -> LanguageInfo:
        return LanguageInfo(self._context)

    def info(self) -> LanguageInfo:
        return self._info

    def sampling(self) -> Sampling:
        given = self.config.rollout.stop_token_ids
        if unknown := [token for token in given if token >= self._info.vocab_size]:
            raise InputError(f"--rollout-stop-token-ids {unknown[0]} is outside the model's vocabulary.")
        return dataclasses.replace(super().sampling(), stop_token_ids=self._info.eos_token_ids + given)

    def admit(self, source: ModelSource) -> None:
        """The other model is given every token id that the actor reads."""
        import transformers

        model, path = self._info, source.path
        if path == model.path:
            return
        with loading_model(path):
            outer = transformers.AutoConfig.from_pretrained(path, trust_remote_code=self.config.model.trust_remote_code)
        architecture, vocabulary = outer.get_text_config(), self._vocabulary_of(source, outer)
        if vocabulary is None and not source.is_relative:
            raise InputError(f"{source.flag} {path} has no tokenizer files to compare with those of {model.path}.")
        if architecture.vocab_size < model.vocab_size or vocabulary not in (None, model.tokenizer.get_vocab()):
            raise InputError(f"{source.flag} {path} has another tokenizer or vocabulary than the model {model.path}.")
        if model.hold_to(position_limit(architecture), f"{source.flag}'s"):
            logger.info("The context is held to {}'s limit of {} tokens.", source.flag, model.context_length)

    def _vocabulary_of(self, source: ModelSource, architecture: Any) -> dict[str, int] | None:
        """Return the actor's if the model or its adapter has that, and None for a folder of weights alone."""
        import transformers

        trust, own, found = self.config.model.trust_remote_code, self._info.tokenizer.get_vocab(), None
        with suppress(OSError, ValueError):
            tokenizer = transformers.AutoTokenizer.from_pretrained(source.path, trust_remote_code=trust)
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
                found = tokenizer.get_vocab()
            if found != own and source.adapter:
                adapted = load_tokenizer(source.path, source.adapter, architecture, trust)
                found = own if adapted.get_vocab() == own else found
        return found

    def files(self, source: ModelSource, is_actor: bool) -> dict[str, Path]:
        return defining_files(source, is_actor, self.config)

    def logprob_fault(self, logprobs: Tensor) -> str | None:
        """Huge weights can still give finite logits: all zero, once the squares in a norm overflow, or else huge."""
        if not logprobs.isfinite().all():
            return "logits are not finite"
        if (logprobs * self.config.rollout.temperature < -_WIDEST_LOGIT_GAP).any():
            return f"logits are more than {_WIDEST_LOGIT_GAP:g} apart"
        if len(logprobs) > 3 and logprobs.min() == logprobs.max() < _UNIFORM_LOGPROB:
            return "logits are the same for every token"
        return None

    def finish_export(self, folder: Path) -> None:
        exports.add_side_files(folder, self._info, has_own_template=self.config.model.chat_template is None)
        exports.keep_processor_settings(folder, processor_settings(self.config))

    def export_fault(self, folder: Path) -> str | None:
        return exports.what_is_missing(folder, self.config.model.trust_remote_code)
