"""From hidden states to logits, as the model's own forward does it, without running its layers."""

import copy
from typing import Any

import torch
from torch import Tensor


class Head:
    """`output` is one that the backbone gave."""

    def __init__(self, model: Any, backbone: Any, output: Any) -> None:
        self._model, self._backbone, self._output = model, backbone, copy.copy(output)
        # Large states, so that a soft cap shows.
        states = 100 * output.last_hidden_state[0, -2:]
        self._output.last_hidden_state = None
        self._is_plain = torch.equal(
            self._by_own_forward(states).float(), model.get_output_embeddings()(states).float()
        )

    def __call__(self, states: Tensor) -> Tensor:
        logits = self._model.get_output_embeddings()(states) if self._is_plain else self._by_own_forward(states)
        return logits.float()

    def _by_own_forward(self, states: Tensor) -> Tensor:
        """The backbone is made to answer with these states, so any scale or cap of the logits is the model's own."""
        output = copy.copy(self._output)
        output.last_hidden_state = states[None]
        self._backbone.forward = lambda *_, **__: output
        try:
            logits: Tensor = self._model(input_ids=states.new_zeros(1, 1, dtype=torch.int64), use_cache=False).logits
        finally:
            del self._backbone.forward
        return logits[0]
