"""What the run knows of the model without loading its weights."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from loguru import logger

from miles_core.config.adapters import ADAPTER_CONFIG, is_hub_name
from miles_core.config.schema import Config
from miles_core.errors import InputError, describe
from miles_core.rollout.context_length import position_limit

_NO_LIMIT = 1 << 30
# How a template's own opening of a reply begins the thinking, or skips it.
_OWN_THINKING = re.compile(r"(<think>\s*|(<think>\s*)?</think>\s*)\Z")
_READING_THE_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"'\\]*)\1\s*\)""")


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


class ModelInfo:
    """The tokenizer and the limits of the model being trained."""

    path: str
    model_type: str
    """As in its config.json."""
    tokenizer: Any
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    context_length: int
    """Most tokens of prompt and response. An engine that has less room lowers it as it starts."""
    started: datetime
    """The time that chat templates see. A resume keeps it, or a template with a date would change the prompts."""

    def __init__(self, config: Config, started: datetime | None = None) -> None:
        import transformers

        self.started = started or datetime.now()
        if config.model.path is None:
            raise InputError("No model is chosen. Give --hf-checkpoint.")
        self.path = path = config.model.path
        trust = config.model.trust_remote_code
        adapter = config.lora.adapter_path if config.lora.adapter_is_model else None
        with loading_model(path):
            whole = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust)
            self.tokenizer = load_tokenizer(path, adapter, whole, trust)
        # Without tokenizer files, transformers builds an empty tokenizer and says nothing.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids) + 1:
            raise InputError(f"The model {adapter or path} has no tokenizer files.")
        architecture = whole.get_text_config()
        self.model_type, self.vocab_size = whole.model_type, architecture.vocab_size

        # Of the checkpoint's generation settings, only the tokens that end a response are used.
        endings = [self.tokenizer.eos_token_id, getattr(architecture, "eos_token_id", None)]
        with suppress(OSError, ValueError):
            endings.append(_generation_eos(path))
        found = {token for ending in endings for token in (ending if isinstance(ending, list) else [ending])}
        self.eos_token_ids = tuple(sorted(t for t in found if t is not None and t < self.vocab_size))

        self.context_length = _context_length(architecture, config)
        self._skip_special_tokens = config.rollout.skip_special_tokens
        bos = self.tokenizer.bos_token_id
        adds_bos = self.tokenizer.encode("a")[:1] == [bos] != self.tokenizer.encode("a", add_special_tokens=False)[:1]
        self._bos: list[int] = [bos] if adds_bos else []

    def folder(self) -> Path:
        """The starting model on this machine. One from the hub is downloaded if need be."""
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
        """The text of a conversation, ready for the assistant's turn."""
        if not self.tokenizer.chat_template:
            raise InputError(f"The model {self.path} has no chat template, so it takes only plain text prompts.")
        begun = messages[-1].get("content") if len(messages) > 1 else None
        if template_arguments.get("continue_final_message") in (True, "content") and str(begun).startswith("<think>"):
            # Templates for reasoning would put an empty, closed block of thinking before it, or drop it.
            opening = {"continue_final_message": False, "add_generation_prompt": True}
            return _OWN_THINKING.sub("", self.render_chat(messages[:-1], **template_arguments | opening)) + str(begun)
        # Written into the template, as transformers passes no function to it.
        template = _READING_THE_CLOCK.sub(
            lambda call: json.dumps(self.started.strftime(call["format"])),
            self.tokenizer.get_chat_template(tools=template_arguments.get("tools")),
        )
        arguments = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
        return str(self.tokenizer.apply_chat_template(messages, **(arguments | template_arguments)))

    def encode(self, text: str) -> list[int]:
        """Token ids with nothing added, as for `Policy.observe`."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_prompt(self, text: str) -> list[int]:
        """Token ids that start with exactly one BOS if the model uses one, whether or not the text has it."""
        token_ids = self.encode(text)
        return token_ids if token_ids[:1] == self._bos else self._bos + token_ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(
            self.tokenizer.decode(
                token_ids, skip_special_tokens=self._skip_special_tokens, clean_up_tokenization_spaces=False
            )
        )

    def ends_in_stop(self, token_ids: Sequence[int], stops: Sequence[str]) -> bool:
        """Whether the last tokens hold one of the stop texts. Ask after each token."""
        if not stops:
            return False
        # A token holds at least a byte. The extra ones keep a leading space from being decoded away.
        window = max(len(stop.encode()) for stop in stops) + 4
        text = self.tokenizer.decode(token_ids[-window:], clean_up_tokenization_spaces=False)
        return any(stop in text for stop in stops)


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


def _context_length(architecture: Any, config: Config) -> int:
    """In training, the reference, the teacher and the critic read every token too."""
    import transformers

    limits = {"the model's": position_limit(architecture)}
    for role in ("ref", "teacher", "critic") if "objective" in config.providers else ():
        if path := getattr(config, role).load:
            with loading_model(path):
                other = transformers.AutoConfig.from_pretrained(path, trust_remote_code=config.model.trust_remote_code)
            limits[f"--{role}-load's"] = position_limit(other.get_text_config())
    limit, whose = min(((limit or _NO_LIMIT, whose) for whose, limit in limits.items()), key=lambda pair: pair[0])
    if (wanted := config.rollout.max_context_len) and wanted > limit:
        raise InputError(f"--rollout-max-context-len {wanted} is above {whose} limit of {limit} tokens.")
    if not wanted and whose != "the model's":
        logger.info("The context is held to {} limit of {} tokens.", whose, limit)
    return wanted or limit
