"""The reward `reward_model`: a Hugging Face model that classifies a sequence into one number."""

import asyncio
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from miles_bundled_data import Chat, plain_text
from miles_bundled_vision import digests_in, opening_with_images

from miles_core import Episode, InputError, NoVerdict, Prompt, RunContext, loading_model, position_limit, setting


@dataclass(frozen=True)
class RewardModelSettings:
    """The reward `reward_model`."""

    path: str | None = setting(
        None,
        "A sequence-classification model with one output: a folder or a hub name.",
        flag="--reward-model",
        kind="input_path",
    )
    device: str | None = setting(None, "cpu, cuda or cuda:N. Unset: as --device.")


class RewardModel:
    """It reads one episode at a time, so that a score never depends on padding or on its batch."""

    def __init__(self, settings: RewardModelSettings, context: RunContext) -> None:
        import torch
        import transformers

        if (path := settings.path) is None:
            raise InputError("The reward reward_model needs --reward-model.")
        device = _device(settings.device or context.config.model.device)
        trust = {"trust_remote_code": context.config.model.trust_remote_code}
        with loading_model(path):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(path, **trust)
            model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
                path, dtype="auto" if device.type == "cuda" else torch.float32, output_loading_info=True, **trust
            )
        # transformers gives a language model a random head, and a folder without a tokenizer an empty one.
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"--reward-model {path} is no trained reward model: it has no weight {missing[0]}.")
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids) + 1:
            raise InputError(f"--reward-model {path} has no tokenizer files.")
        if model.config.num_labels != 1:
            raise InputError(
                f"--reward-model {path} has {model.config.num_labels} outputs, not one. "
                "Say which is the reward in a function of your own (--custom-rm-path)."
            )
        self._model = model.to(device).eval()
        positions = position_limit(model.config.get_text_config())
        self._limit = min(positions or 1 << 30, self._tokenizer.model_max_length)
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._thread = ThreadPoolExecutor(1, "reward-model")

    def check_prompt(self, prompt: Prompt) -> None:
        if digests_in(opening_with_images(prompt)):
            raise ValueError("it has an image, and a reward model reads only text. The reward judge takes images.")
        # A token holds at least a byte, so most rows need no tokenising.
        if len(plain_text(prompt.messages or prompt.text).encode()) > self._limit // 2:
            self._question(prompt)

    async def __call__(self, episode: Episode) -> float:
        return await asyncio.wrap_future(self._thread.submit(self._score, episode.prompt, episode.answer))

    def _score(self, prompt: Prompt, answer: str) -> float:
        # An answer that spells a special token could otherwise forge turns of the chat.
        answer = self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", answer)
        try:
            return min(map(self._forward, self._windows(self._question(prompt), answer)))
        except Exception:
            # The answer is at fault only if the model works without it.
            try:
                self._forward(self._encode(self._question(prompt), "."))
            except Exception as error:
                raise NoVerdict(f"the reward model fails whatever the answer: {error}") from error
            raise

    def _question(self, prompt: Prompt) -> str | Chat:
        """Return what is read with every answer. It never depends on the answer, which so can push nothing out."""
        question, most = prompt.messages or prompt.text, self._limit - self._limit // 8
        while (length := self._encode(question, "")["input_ids"].shape[1]) > most:
            turns = [] if isinstance(question, str) else [i for i, m in enumerate(question) if m["role"] == "user"]
            if isinstance(question, str) or len(turns) < 3:
                raise ValueError(
                    f"its prompt takes {length} tokens, and the reward model has room for {most} beside an answer. "
                    "Leave such rows out with --rollout-max-prompt-len, or take a model with a longer context."
                )
            question = question[: turns[1]] + question[turns[2] :]
        return question

    def _windows(self, question: str | Chat, answer: str) -> Iterator[Any]:
        """Yield the question with the answer, or with each part of an answer that is too long."""
        if (inputs := self._encode(question, answer))["input_ids"].shape[1] <= self._limit:
            yield inputs
        else:
            yield from self._windows(question, answer[: len(answer) // 2])
            yield from self._windows(question, answer[len(answer) // 2 :])

    def _encode(self, question: str | Chat, answer: str) -> Any:
        tokenizer, is_chat = self._tokenizer, bool(self._tokenizer.chat_template)
        if is_chat:
            chat = [{"role": "user", "content": question}] if isinstance(question, str) else question
            if chat[-1]["role"] == "assistant":
                # The answer goes on with a turn that the prompt began.
                chat, answer = chat[:-1], (chat[-1].get("content") or "") + answer
            texts = [tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": answer}], tokenize=False)]
        else:
            # An encoder takes the two as a pair.
            texts = [plain_text(question), answer] if tokenizer.sep_token else [plain_text(question) + answer]
        return tokenizer(
            *[[text] for text in texts], add_special_tokens=not is_chat, return_tensors="pt", verbose=False
        )

    def _forward(self, inputs: Any) -> float:
        import torch

        with torch.inference_mode():
            return float(self._model(**inputs.to(self._model.device)).logits[0, 0])

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _device(name: str) -> Any:
    import torch

    count = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if count else []), *(f"cuda:{index}" for index in range(count))]
    if name not in ("auto", *known):
        raise InputError(
            f"The reward model cannot run on {name!r} (--reward-model-device). Here are: {', '.join(known)}."
        )
    return torch.device(name if name != "auto" else "cuda" if count else "cpu")
