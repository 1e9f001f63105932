"""The state of a recurrent or convolutional layer, in a form that gradients pass through."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

State = dict[tuple[str, int], Tensor]
"""It holds a layer's tensors by kind and number, each with a row per sequence."""
_MOST_STATES = 4


class StateLayer(LinearAttentionLayer):  # type: ignore[misc]
    """Unlike transformers' own, it replaces its tensors instead of writing into them."""

    def __init__(self, state: State) -> None:
        super().__init__(number_of_states=1 + max((number for _, number in state), default=_MOST_STATES - 1))
        for (kind, number), tensor in state.items():
            self._set(kind, number, tensor)

    def _set(self, kind: str, number: int, tensor: Tensor) -> None:
        self.has_previous_state[number] = True
        if kind == "conv":
            self.conv_states[number], self.is_conv_states_initialized[number] = tensor, True
        else:
            self.recurrent_states[number], self.is_recurrent_states_initialized[number] = tensor, True

    @property
    def state(self) -> State:
        kinds = {"conv": self.conv_states, "recurrent": self.recurrent_states}
        return {(kind, number): own for kind in kinds for number, own in kinds[kind].items() if own is not None}

    def update_conv_state(self, inputs: Tensor, state_idx: int = 0, *, conv_kernel_size: int, **_: Any) -> Tensor:
        if (earlier := self.conv_states[state_idx]) is not None:
            inputs = torch.cat([earlier, inputs], -1)
        elif inputs.shape[-1] < conv_kernel_size:
            inputs = torch.nn.functional.pad(inputs, (conv_kernel_size - inputs.shape[-1], 0))
        self._set("conv", state_idx, inputs[..., -conv_kernel_size:])
        return inputs

    def update_recurrent_state(self, state: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
        self._set("recurrent", state_idx, state)
        return state


def cache_of(index: int, state: State) -> tuple[Any, StateLayer]:
    """Return a transformers cache that has this state for the layer of that index, and its entry for the layer."""
    layer = StateLayer(state)
    return transformers.Cache(layers=[layer] * (index + 1)), layer
