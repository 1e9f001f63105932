"""A Hugging Face model on its device, run on packed tokens or through its own forward."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from miles_bundled_vision import placeholder_ids
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from miles_bundled_torch import products
from miles_bundled_torch.embeddings import with_attached
from miles_bundled_torch.family_choice import family_of
from miles_bundled_torch.heads import Head
from miles_bundled_torch.norms import fuse_norms
from miles_bundled_torch.original import OriginalTensors
from miles_bundled_torch.packing import Mixing, Packing
from miles_bundled_torch.placement import (
    Role,
    choose_device,
    choose_dtype,
    choose_threads,
    keep_freed_memory,
    trim_heap,
)
from miles_bundled_torch.routers import Routers
from miles_bundled_torch.sight import Sight, is_image
from miles_bundled_torch.tower import Tower
from miles_core import InputError, Numerics, Placeholder, RunContext

T = TypeVar("T")
Prepare = Callable[[Any, Any], None]
"""It is given the frozen model and its backbone, before they are placed."""


class CausalModel:
    """It runs through its own forward until `choose_path` has found that it can be packed."""

    def __init__(
        self,
        path: str,
        context: RunContext,
        dtype: torch.dtype,
        numerics: Numerics | None,
        role: Role = "trainer",
        prepare: Prepare | None = None,
        lent: Mapping[str, Tensor] | None = None,
    ) -> None:
        """It computes on those of the `lent` weights that it can, in place of copies of its own."""
        config, self.path, self.numerics, self._blobs = context.config, path, numerics, context.blobs
        torch.set_num_threads(choose_threads(config, role))
        self.device, self.dtype = choose_device(config, role), choose_dtype(config)
        if self.device.type == "cpu":
            keep_freed_memory()
        elif self.device.type == "cuda":
            # cuDNN makes a plan for each new shape, which takes far longer than the attention, and trees always differ.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.family = family_of(path, context)
        self.module = self.family.load(path, dtype).requires_grad_(False)
        self.backbone, self.architecture = self.family.backbone(self.module), self.module.config.get_text_config()
        if prepare is not None:
            prepare(self.module, self.backbone)
        # Never put in training mode: dropout would part the trainer's log-probs from the engine's.
        self.module.eval()
        if numerics is not None:
            numerics.adapt(self.module, self.device, self.dtype)
        elif self.device.type == "cuda":
            fuse_norms(self.backbone, self.device, self.dtype)
        elif self.device.type == "cpu":
            products.adapt_for_the_cpu(self.module, self.dtype)
        self.routers = Routers(self.family.routers(self.backbone), self.architecture)
        self.tower = Tower(self.module, self.family, path, context, self.device, self.dtype)
        self.sight = Sight(self.module, self.family, self.tower, path, context)
        # Every role rules out the actor's, since it must score whatever that samples.
        is_the_actors = path == config.model.path
        ruled_out = placeholder_ids(self.module.config) if is_the_actors else context.model.placeholder_ids
        self._ruled_out = self.tensor(ruled_out)
        self.packing: Packing | None = None
        self.head: Head | None = None
        """It is None if the logits cannot be made apart from the layers."""
        self.has_causal_kernel = True
        self.borrowed: list[Any] = []
        """These parameters are another model's memory."""
        for name, parameter in self.module.named_parameters():
            if (own := (lent or {}).get(name)) is not None and (own.shape, own.dtype) == (
                parameter.shape,
                parameter.dtype,
            ):
                parameter.data = own
                self.borrowed.append(parameter)
        self._place()
        trim_heap()

    @property
    def rope_varies(self) -> bool:
        """It is true if the rotary embedding chooses its frequencies by a pass's positions, in Python."""
        return (getattr(self.architecture, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")

    def forget_pass(self) -> None:
        """Drop the last pass's description, which refers to its memory."""
        if self.packing is not None:
            vars(self.packing).pop("current", None)

    def _place(self) -> None:
        borrowed = set(self.borrowed)
        for parameter in (own for own in self.module.parameters() if own not in borrowed):
            # A copy, so that the weights do not depend on a mapped file, nor their alignment on its layout.
            parameter.data = parameter.data.to(self.device, copy=True)
        self.module.to(self.device)

    def move(self, device: torch.device) -> None:
        """Move the weights in place, since an optimizer and its gradient hooks hold these very tensors."""
        for parameter in self.module.parameters():
            parameter.data = parameter.data.to(device)

    def with_full_weights(self, work: Callable[[], T]) -> T:
        """Run work that uses the module. It returns the tensors that gradients may come back through."""
        return work()

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def inputs(self, keys: Sequence[int]) -> Tensor:
        """Return the token ids of a prefix key or, if it has attachments, the embeddings."""
        if min(keys) >= 0:
            return self.tensor(keys)
        token_ids = self.tensor([key.token_id if isinstance(key, Placeholder) else key for key in keys])
        embedded = with_attached(self.module.get_input_embeddings()(token_ids), keys, self._blobs)
        return self.sight.with_features(embedded, keys)

    def run_spans(self, spans: Sequence[tuple[Sequence[int], int, int]], indices: Tensor, mixing: Mixing) -> Tensor:
        """Do as `hidden_states` does, for the spans (keys, start, stop), whose tokens have those indices."""
        inputs = self.inputs([key for keys, start, stop in spans for key in keys[start:stop]])
        positions = self.sight.positions(spans) if self.family.sees_images else None
        return self.hidden_states(inputs, indices if positions is None else positions.to(self.device), mixing)

    def hidden_states(self, inputs: Tensor, positions: Tensor, mixing: Mixing) -> Tensor:
        """Return [tokens, hidden] of packed tokens, where `mixing` decides what each one sees."""
        assert self.packing is not None
        return self.packing.hidden_states(inputs, positions, mixing)

    def logits(self, states: Tensor) -> Tensor:
        return self.without_placeholders(states.float() if self.head is None else self.head(states))

    def without_placeholders(self, logits: Tensor) -> Tensor:
        return logits.index_fill(-1, self._ruled_out, -torch.inf) if len(self._ruled_out) else logits

    def log_softmax(self, logits: Tensor) -> Tensor:
        return self.numerics.log_softmax(logits) if self.numerics else logits.log_softmax(-1)

    def padded(self, sequences: Sequence[Sequence[int]], side: str) -> dict[str, Tensor]:
        """Return the keyword under which the model's own forward takes these prefix keys as one batch."""
        if any(is_image(key) for keys in sequences if min(keys) < 0 for key in keys):
            raise InputError(f"Images need the fast path, which the model {self.path} does not take.")
        rows = self.inputs([key for keys in sequences for key in keys]).split(list(map(len, sequences)))
        batch = pad_sequence(list(rows), batch_first=True, padding_side=side)
        return {"inputs_embeds" if batch.is_floating_point() else "input_ids": batch}

    def own_states(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Return what `logits` takes, as [sequences, tokens, width], by the model's own layers.

        Nothing sees the padding, which follows the tokens.
        """
        inputs = self.padded(sequences, "right")
        output = (self.module if self.head is None else self.backbone)(**inputs, use_cache=False)
        states: Tensor = output.logits if self.head is None else output.last_hidden_state
        return states

    def in_checkpoint_form(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.family.checkpoint_weights(self.module, weights):
            # transformers turns some stacked experts over as it loads them, and does not turn them back.
            is_turned = weight.ndim == 3 and self._stored_shapes.get(name) == weight.mT.shape != weight.shape
            yield name, weight.mT if is_turned else weight

    @cached_property
    def _stored_shapes(self) -> dict[str, tuple[int, ...]]:
        return OriginalTensors(self.path).shapes()

    def checkpoint_name(self, name: str) -> str:
        """Return what a checkpoint calls a linear layer, or a factor of its adapter."""
        layer, mark, rest = name.partition(".lora_")
        weight = torch.empty(self.module.get_submodule(layer).weight.shape, device="meta")
        renamed = [own for own, _ in self.in_checkpoint_form([(f"{layer}.weight", weight)])]
        return (renamed[0].removesuffix(".weight") if len(renamed) == 1 else layer) + mark + rest


def stored_buffers(module: Any) -> dict[str, Tensor]:
    """Return those that checkpoints hold, such as a router's bias."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, part in module.named_modules()
        for name, buffer in part.named_buffers(recurse=False)
        if name not in part._non_persistent_buffers_set
    }


def digests(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, bytes]:
    return {
        name: hashlib.blake2b(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data).digest()
        for name, tensor in tensors
    }
