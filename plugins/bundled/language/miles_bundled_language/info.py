"""What the run knows of a language model without loading its weights."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from miles_bundled_vision import VisionSettings, placeholder_ids, processor_of, vision_settings

from miles_bundled_language.template_file import replace_template
from miles_core import InputError, ModelInfo, RunContext, loading_model, position_limit

_NO_LIMIT = 1 << 30


class LanguageInfo(ModelInfo):
    def __init__(self, context: RunContext) -> None:
        import transformers

        self._context, self.started, config = context, context.started, context.config
        if config.model.path is None:
            raise InputError("No model is chosen. Give --hf-checkpoint.")
        self.path = path = config.model.path
        trust = config.model.trust_remote_code
        adapter = config.lora.adapter_path if config.lora.adapter_is_model else None
        with loading_model(path):
            outer = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust)
            self.tokenizer = load_tokenizer(path, adapter, outer, trust)
        # Without tokenizer files, transformers builds an empty tokenizer and says nothing.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids) + 1:
            raise InputError(f"The model {adapter or path} has no tokenizer files.")
        if config.model.chat_template:
            replace_template(self.tokenizer, config.model.chat_template)
        architecture = outer.get_text_config()
        self.model_type, self.vocab_size = outer.model_type, architecture.vocab_size
        self.placeholder_ids = placeholder_ids(outer)
        if (vision := vision_settings(config)) != VisionSettings() and not self.placeholder_ids:
            raise InputError(f"The model {path} takes no images, so the settings under `vision` would have no effect.")
        # Loading it checks its settings. It is held, so that the renderer need not load it again.
        self._processor = processor_of(path, config) if vision.processor_kwargs else None

        # Of the checkpoint's generation settings, only the tokens that end a response are used.
        endings = [self.tokenizer.eos_token_id, getattr(architecture, "eos_token_id", None)]
        with suppress(OSError, ValueError):
            endings.append(_generation_eos(path))
        found = {token for ending in endings for token in (ending if isinstance(ending, list) else [ending])}
        self.eos_token_ids = tuple(sorted(t for t in found if t is not None and t < self.vocab_size))

        self._wanted_length = config.rollout.max_context_len
        self.context_length = self._wanted_length or _NO_LIMIT
        self.hold_to(position_limit(architecture), "the model's")
        self._skip_special_tokens = config.rollout.skip_special_tokens
        self._encodes_plainly = _leaves_to_backend(self.tokenizer, "encode", "_encode_plus", "_convert_encoding")
        self._decodes_plainly = _leaves_to_backend(self.tokenizer, "decode", "_decode")
        bos = self.tokenizer.bos_token_id
        adds_bos = self.tokenizer.encode("a")[:1] == [bos] != self.tokenizer.encode("a", add_special_tokens=False)[:1]
        self._bos: list[int] = [bos] if adds_bos else []

    def hold_to(self, limit: int | None, whose: str) -> bool:
        """Keep the context within a model's limit, and say whether that has shortened it."""
        if limit is None or limit >= self.context_length:
            return False
        if self._wanted_length:
            raise InputError(
                f"--rollout-max-context-len {self._wanted_length} is above {whose} limit of {limit} tokens."
            )
        self.context_length = limit
        return True

    def folder(self) -> Path:
        from huggingface_hub import snapshot_download

        if Path(self.path).is_dir():
            return Path(self.path).absolute()
        with loading_model(self.path):
            # As transformers does, it takes pickled weights only where there are no others.
            for weights in ("model*.safetensors", "pytorch_model*.bin"):
                small = ["*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt"]
                folder = Path(snapshot_download(self.path, allow_patterns=[weights, *small]))
                if any(folder.glob(weights)):
                    break
        return folder

    def render_chat(self, messages: Sequence[dict[str, Any]], **template_arguments: Any) -> str:
        return self._context.renderer.text(messages, **template_arguments)

    def encode(self, text: str) -> list[int]:
        if self._encodes_plainly and isinstance(text, str) and _is_backend_neutral(self.tokenizer):
            # transformers would also have each token's offsets worked out, which takes as long again.
            return list(self.tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_prompt(self, text: str) -> list[int]:
        token_ids = self.encode(text)
        return token_ids if token_ids[:1] == self._bos else self._bos + token_ids

    def decode(self, token_ids: Sequence[int]) -> str:
        if self._decodes_plainly and isinstance(token_ids, list):
            # transformers would first go through the ids in Python, which takes as long as decoding them.
            return str(self.tokenizer.backend_tokenizer.decode(token_ids, self._skip_special_tokens))
        return str(
            self.tokenizer.decode(
                token_ids, skip_special_tokens=self._skip_special_tokens, clean_up_tokenization_spaces=False
            )
        )

    def ends_in_stop(self, token_ids: Sequence[int], stops: Sequence[str]) -> bool:
        if not stops:
            return False
        # A token holds at least a byte. The extra ones keep a leading space from being decoded away.
        window = max(len(stop.encode()) for stop in stops) + 4
        text = self.tokenizer.decode(token_ids[-window:], clean_up_tokenization_spaces=False)
        return any(stop in text for stop in stops)


def _leaves_to_backend(tokenizer: Any, *methods: str) -> bool:
    """Say whether its class adds nothing to those methods, which then only call the tokenizers library."""
    from transformers import PreTrainedTokenizerFast

    return all(getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name) for name in methods)


def _is_backend_neutral(tokenizer: Any) -> bool:
    """transformers sets these for each call and leaves them so, and a plugin may have made the last call."""
    backend = tokenizer.backend_tokenizer
    splits_alike = backend.encode_special_tokens == tokenizer.split_special_tokens
    return splits_alike and backend.truncation is None and backend.padding is None


def _generation_eos(path: str) -> Any:
    from transformers.utils import cached_file

    return json.loads(Path(cached_file(path, "generation_config.json")).read_bytes()).get("eos_token_id")


def load_tokenizer(path: str, adapter: str | None, architecture: Any, trust: bool) -> Any:
    """An adapter may bring a tokenizer or a chat template. What it lacks is its base model's."""
    import transformers

    def adapters(name: str) -> Any:
        return adapter and transformers.utils.cached_file(adapter, name, _raise_exceptions_for_missing_entries=False)

    tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust)
    if adapters("tokenizer_config.json"):
        template = tokenizer.chat_template
        tokenizer = transformers.AutoTokenizer.from_pretrained(adapter, config=architecture, trust_remote_code=trust)
        tokenizer.chat_template = tokenizer.chat_template or template
    elif file := adapters("chat_template.jinja"):
        tokenizer.chat_template = Path(file).read_text(encoding="utf-8")
    return tokenizer
