"""The last resort for decoding: padded batches through the model's own forward, with its own cache."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from miles_bundled_torch.decoders import Tokens
from miles_bundled_torch.models import CausalModel


class _Cohort:
    """These sequences began together and share a cache, so one that ends is carried along until the last does."""

    def __init__(self, model: CausalModel, prompts: Sequence[Tokens], with_routes: bool) -> None:
        self._model, self._histories, self._caches = model, list(map(list, prompts)), dict[str, Any]()
        self._accepted = inspect.signature(model.module.forward).parameters
        self._is_padded, self._with_routes = len(set(map(len, prompts))) > 1, with_routes
        self._routes: list[Tensor] = []
        self.ended: set[int] = set()

    def extend(self, tokens: dict[int, int] | None = None) -> Tensor:
        """Append a token to each row that goes on, and return every row's next-token logits."""
        for row, history in enumerate(self._histories) if tokens else ():
            history.append((tokens or {}).get(row, history[-1]))
        model, lengths = self._model, self._model.tensor(list(map(len, self._histories)))[:, None]
        new = [history[-1:] for history in self._histories] if self._caches else self._histories
        width, count = max(map(len, self._histories)), max(map(len, new))
        positions = torch.arange(width, device=model.device) - (width - lengths)
        optional: dict[str, Any] = {"logits_to_keep": 1}
        if self._is_padded:
            # A row that has ended may be at the model's last position.
            positions[list(self.ended), -1] = -1
            optional |= {"attention_mask": (positions >= 0).long(), "position_ids": positions[:, -count:].clamp(min=0)}
        taken = {name: value for name, value in optional.items() if name in self._accepted}
        output = model.module(**model.padded(new, "left"), **taken, **self._caches, use_cache=True)
        if self._with_routes:
            earlier = self._routes if self._caches else []
            self._routes = [*earlier, model.routers.routes().unflatten(0, (len(new), count))]
        self._caches = {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}
        return model.without_placeholders(output.logits[:, -1].float())

    def routes(self, row: int) -> Tensor:
        return torch.cat([own[row] for own in self._routes])[-len(self._histories[row]) :]


class PaddedDecoder:
    """Unless the model heeds a mask over padding on the left, only prompts of one length share a batch."""

    def __init__(self, model: CausalModel, heeds_padding: bool, with_routes: bool = False) -> None:
        self.model, self._heeds_padding, self._with_routes = model, heeds_padding, with_routes
        self._slots: list[tuple[_Cohort, int]] = []

    @property
    def token_bytes(self) -> int:
        """This is an estimate."""
        architecture = self.model.architecture
        heads = getattr(architecture, "num_attention_heads", 1)
        width = getattr(architecture, "head_dim", None) or architecture.hidden_size // heads
        key_heads = getattr(architecture, "num_key_value_heads", None) or heads
        return int(2 * architecture.num_hidden_layers * key_heads * width * self.model.dtype.itemsize)

    def admit(self, prompts: Sequence[Tokens]) -> Tensor:
        batches: dict[int, list[int]] = defaultdict(list)
        for index, prompt in enumerate(prompts):
            batches[0 if self._heeds_padding else len(prompt)].append(index)
        slots, logits = dict[int, tuple[_Cohort, int]](), dict[int, Tensor]()
        for indices in batches.values():
            cohort = _Cohort(self.model, [prompts[index] for index in indices], self._with_routes)
            slots |= {index: (cohort, row) for row, index in enumerate(indices)}
            logits |= dict(zip(indices, cohort.extend(), strict=True))
        self._slots += [slots[index] for index in range(len(prompts))]
        return torch.stack([logits[index] for index in range(len(prompts))])

    def advance(self, tokens: list[int]) -> Tensor:
        by_cohort: dict[_Cohort, dict[int, int]] = defaultdict(dict)
        for (cohort, row), token in zip(self._slots, tokens, strict=True):
            by_cohort[cohort][row] = token
        logits = {cohort: cohort.extend(own) for cohort, own in by_cohort.items()}
        return torch.stack([logits[cohort][row] for cohort, row in self._slots])

    def routes(self, slot: int, start: int) -> Tensor:
        cohort, row = self._slots[slot]
        return cohort.routes(row)[start:]

    def remove(self, slot: int) -> None:
        cohort, row = self._slots[slot]
        cohort.ended.add(row)
        self._slots[slot] = self._slots[-1]
        self._slots.pop()

    def clear(self) -> None:
        self._slots = []
