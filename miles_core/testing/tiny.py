"""A real two-layer model with random weights, and a tokenizer with a token for each byte."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

PAD, BOS, EOS = 0, 1, 2
_SPECIAL = ("<pad>", "<s>", "</s>", "<end>")
# The last token is "ab". With it, encoding a text again can change its tokens, as in real tokenizers.
VOCAB_SIZE = len(_SPECIAL) + 256 + 1

_CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
)
_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    # Large weights, so that a token that attends to the wrong place changes the log-probs plainly.
    "initializer_range": 0.2,
}


def byte_ids(text: str) -> list[int]:
    return [len(_SPECIAL) + byte for byte in text.encode()]


def make_tiny_model(folder: str | PathLike[str], model_type: str = "llama", *, seed: int = 0, **config: Any) -> Path:
    """Write a Hugging Face folder with a two-layer model and its tokenizer. `config` overrides the model's."""
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    architecture = transformers.AutoConfig.for_model(model_type, **(_CONFIG | config))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(architecture).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def make_tokenizer() -> Any:
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    # Printable bytes stand for themselves, and the others take the characters from 256 on, in order.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spare = (character for character in alphabet if ord(character) > 255)
    characters = [chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)]
    vocabulary = {token: id for id, token in enumerate([*_SPECIAL, *characters, "ab"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["<end>"],
        chat_template=_CHAT_TEMPLATE,
    )


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="miles-testing-")


def shared_path(name: str) -> Path:
    """Return a place that lasts as long as this process."""
    return Path(_scratch().name) / name


def shared_model_path(seed: int = 0) -> Path:
    return shared_path(f"model-{seed}")


def shared_model(seed: int = 0) -> Path:
    """Made on first use."""
    path = shared_model_path(seed)
    return path if path.exists() else make_tiny_model(path, seed=seed)


def load_plain(folder: str | PathLike[str]) -> Any:
    """Return the model as transformers runs it, with none of our code."""
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation="eager"
    ).eval()


def plain_distributions(model: Any, prompt: Sequence[int], response: Sequence[int], temperature: float = 1.0) -> Tensor:
    import torch

    logits: Tensor = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    placeholders = filter(None, (getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")))
    logits = logits.index_fill(-1, torch.tensor(list(placeholders), dtype=torch.int64), -torch.inf)
    return (logits / temperature).log_softmax(-1)


def plain_logprobs(model: Any, prompt: Sequence[int], response: Sequence[int], temperature: float = 1.0) -> Tensor:
    return plain_distributions(model, prompt, response, temperature)[list(range(len(response))), list(response)]
