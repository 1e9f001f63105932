"""Loading a Hugging Face model, and running it on packed tokens where its architecture allows."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor

from miles_bundled_torch.embeddings import with_attached
from miles_bundled_torch.placement import Role, choose_device, choose_dtype, choose_threads
from miles_core import Blobs, Config, InputError, Numerics, Placeholder, loading_model

# Their layers mix positions only in plain causal attention, and their logits are the output layer's, unchanged.
_PACKABLE = ("llama", "qwen2", "qwen3", "mistral", "gpt2")
# transformers holds all experts of a layer in two tensors, while their checkpoints have three for each.
_STACKED_EXPERTS = ("qwen2_moe", "qwen3_moe")
T = TypeVar("T")

Attention = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""It maps (layer, query, key, value, scale), each [1, heads, tokens, width], to [1, tokens, heads, width]."""


def _delegated_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    miles_attention: Attention,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return miles_attention(module.layer_idx, query, key, value, scaling or query.shape[-1] ** -0.5), None


transformers.AttentionInterface.register("miles", _delegated_attention)


class CausalModel:
    def __init__(
        self,
        path: str,
        config: Config,
        dtype: torch.dtype,
        numerics: Numerics | None,
        role: Role = "trainer",
        prepare: Callable[[Any], None] | None = None,
        blobs: Blobs | None = None,
    ) -> None:
        """`prepare` is given the frozen module, before it is placed."""
        torch.set_num_threads(choose_threads(config, role))
        self.device = choose_device(config, role)
        if self.device.type == "cuda":
            # cuDNN makes a plan for each new shape, which takes far longer than the attention, and trees always differ.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.module = load_module(path, config, dtype)
        self.module.requires_grad_(False)
        if prepare is not None:
            prepare(self.module)
        # Never put in training mode: dropout would part the trainer's log-probs from the engine's.
        self.module.eval()
        self.why_not_packable = _why_not_packable(self.module)
        if self.why_not_packable is None:
            self.module.set_attn_implementation("miles")
            # Packed tokens have no padding, and looking for some would wait for the device.
            self.module.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
        self.numerics = numerics
        if numerics is not None:
            if self.why_not_packable:
                raise InputError(
                    f"The numerics {config.providers['numerics'][0]} cannot be used: {self.why_not_packable}."
                )
            numerics.adapt(self.module, self.device, choose_dtype(config))
        elif self.device.type == "cuda" and self.why_not_packable is None:
            fuse_norms(self.module)
        self._place()
        self._path, self._blobs = path, blobs

    def _place(self) -> None:
        for parameter in self.module.parameters():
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
        assert self._blobs is not None
        token_ids = self.tensor([key.token_id if isinstance(key, Placeholder) else key for key in keys])
        return with_attached(self.module.get_input_embeddings()(token_ids), keys, self._blobs)

    def hidden_states(self, inputs: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Return [tokens, hidden] of a packable model, where `attention` decides what each token sees."""
        output = self.module.base_model(
            **_named(inputs), position_ids=positions[None], use_cache=False, miles_attention=attention
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.module.get_output_embeddings()(hidden)
        return logits.float()

    def log_softmax(self, logits: Tensor) -> Tensor:
        return self.numerics.log_softmax(logits) if self.numerics else logits.log_softmax(-1)

    def own_forward(self, keys: list[int], last: int, **arguments: Any) -> tuple[Tensor, Any]:
        """Return the logits of the last positions of one sequence, by the model's own forward, and all its output."""
        if self.module._supports_logits_to_keep():
            arguments["logits_to_keep"] = last
        output = self.module(**_named(self.inputs(keys)), **arguments)
        return output.logits[0, -last:].float(), output

    def check_causal(self) -> None:
        """Once all its weights have the type that it computes in."""
        if self.why_not_packable is None:
            return

        def logits_before(last: int) -> tuple[Tensor, torch.dtype]:
            return self.own_forward([3, 4, last], 3, use_cache=False)[0][:2], self.module.dtype

        with torch.no_grad():
            (first, dtype), (second, _) = (self.with_full_weights(partial(logits_before, last)) for last in (5, 6))
        if not torch.allclose(first, second, rtol=0, atol=8 * torch.finfo(dtype).eps * float(first.abs().max())):
            raise InputError(f"The model {self._path} is not causal: its predictions depend on later tokens.")


def _named(inputs: Tensor) -> dict[str, Tensor]:
    return {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs[None]}


def fuse_norms(module: Any) -> None:
    """Replace a packable model's norms, since on CUDA torch has one kernel for what transformers does in seven."""

    def normalise(norm: Any, states: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(states, norm.weight.shape, norm.weight, norm.variance_epsilon)

    for part in module.modules():
        if type(part).__name__.endswith("RMSNorm"):
            part.forward = partial(normalise, part)


def load_module(path: str, config: Config, dtype: torch.dtype) -> Any:
    """Load the model on the CPU."""
    with loading_model(path):
        return _load(path, config.model.trust_remote_code, dtype)


def as_in_checkpoints(module: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield views of the module's weights, under the names that every engine knows."""
    for name, weight in weights:
        owner, _, last = name.rpartition(".")
        if module.config.model_type in _STACKED_EXPERTS and owner.endswith(".experts"):
            parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
            for number, expert in enumerate(weight):
                for part, view in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield f"{owner}.{number}.{part}.weight", view
        else:
            yield name, weight


def digests(module: torch.nn.Module) -> dict[str, bytes]:
    return {
        name: hashlib.blake2b(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data).digest()
        for name, parameter in module.named_parameters()
    }


def _load(path: str, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    architecture = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    if getattr(architecture, "quantization_config", None):
        raise InputError(f"The model {path} is quantised, and cannot be trained. Use its full-precision weights.")
    architecture.return_dict, architecture.output_hidden_states, architecture.output_attentions = True, False, False
    module, report = transformers.AutoModelForCausalLM.from_pretrained(
        path,
        config=architecture,
        dtype=dtype,
        attn_implementation=None,
        generation_config=transformers.GenerationConfig(),
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        # transformers applies an adapter that it finds beside the weights, and from then on saves only that.
        # It has no switch for this, so it is told to look where there is none.
        adapter_kwargs={"subfolder": "no-adapter"},
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The model {path} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return module


def _why_not_packable(module: Any) -> str | None:
    architecture = module.config
    if architecture.model_type not in _PACKABLE or not type(module).__module__.startswith("transformers.models."):
        return f"{type(module).__name__} is not an architecture of the fast path ({', '.join(_PACKABLE)})"
    layer_types = getattr(architecture, "layer_types", None) or ["sliding_attention"]
    if getattr(architecture, "sliding_window", None) and "sliding_attention" in layer_types:
        return "the model has sliding-window attention"
    if getattr(architecture, "is_causal", True) is False:
        return "the model's config turns causal attention off"
    return None
