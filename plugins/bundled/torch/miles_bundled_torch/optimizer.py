"""Float32 master weights and their optimizer, whatever the model computes in."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from loguru import logger
from safetensors.torch import save_file
from torch import Tensor, nn

from miles_bundled_torch.optimizer_files import states_in, tensors_in, write_state
from miles_bundled_torch.optimizer_needs import Splitting
from miles_bundled_torch.weight_kinds import weight_kinds
from miles_core import Config, InputError, MilesError, RunContext, WeightKind

_OF_A_TOWER = re.compile(r"(vision|audio)_(tower|model)|multi_modal_projector|embed_(vision|audio)")


def in_text_only_class(name: str) -> str:
    """Return what the text-only class of a vision model calls one of its modules or weights."""
    return name.replace("model.language_model.", "model.")


class Optimizer:
    """It optimizes float32 tensors, and writes and reads their checkpoint."""

    def __init__(
        self,
        masters: dict[str, Tensor],
        weights: dict[str, Tensor],
        kinds: Mapping[str, WeightKind],
        context: RunContext,
    ) -> None:
        """`weights` are what the model computes with. Each follows its master, unless it is that very tensor.

        `kinds` names those that are stepped as they are here.
        """
        self.masters, self._weights = masters, weights
        self._text_only_names = {in_text_only_class(name): name for name in masters if ".language_model." in name}
        self._settings = context.config.optim
        self._average: dict[str, Tensor] = {}
        names = [name for name in masters if name in kinds and context.built("optimizer")]
        # One at a time on the host, which then needs no room for all gradients.
        is_piecewise = self._settings.cpu_offload and Splitting.of(context).by_weight
        self._units = {
            context.stepper({name: masters[name] for name in unit}, kinds): unit
            for unit in ([[name] for name in names] if is_piecewise else [names])
            if unit
        }
        self._steppers = {name: stepper for stepper, unit in self._units.items() for name in unit}

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Apply the accumulated gradient, and return its norm before clipping."""
        gradients = self._take_gradients()
        for name in self.masters.keys() - gradients.keys():
            # A weight that these tokens did not reach still decays and follows its momentum.
            gradients[name] = torch.zeros_like(self._weights[name], dtype=torch.float32)
        norm = self._norm([gradients[name] for name in self.masters])
        if not math.isfinite(norm):
            raise MilesError("the gradient is not finite, so it was not applied. Check the loss, or lower --lr.")
        if 0 < self._settings.clip_grad < norm:
            torch._foreach_mul_(list(gradients.values()), self._settings.clip_grad / norm)
        self._apply(gradients, lr)
        self._refresh_model()
        return norm

    def _apply(self, gradients: dict[str, Tensor], lr: float) -> None:
        for stepper, names in self._units.items():
            stepper.step({name: gradients.pop(name).to(self.masters[name].device) for name in names}, lr)

    def _gradients(self) -> dict[str, Tensor]:
        """Return the float32 gradients so far, which are on the model's device."""
        raise NotImplementedError

    def _take_gradients(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def lacking_gradient_bytes(self) -> int:
        return sum(self.masters[name].nbytes for name in self.masters.keys() - self._gradients().keys())

    def _norm(self, gradients: list[Tensor]) -> float:
        """Sum by rows first, since one float32 sum over a whole embedding loses its small terms."""
        rows = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
        return float(torch.linalg.vector_norm(rows.double()))

    def _refresh_model(self) -> None:
        for name, weight in self._weights.items():
            if self.masters[name] is not weight:
                weight.copy_(self.masters[name])

    def keep_average(self) -> None:
        self._average = {name: master.detach().clone() for name, master in self.masters.items()}

    @torch.no_grad()
    def update_average(self, decay: float) -> None:
        torch._foreach_lerp_(list(self._average.values()), list(self.masters.values()), 1 - decay)

    @torch.no_grad()
    def swap_average(self) -> None:
        """Exchange it with the weights."""
        for name, master in self.masters.items():
            held = master.clone()
            master.copy_(self._average[name])
            self._average[name].copy_(held)
        self._refresh_model()

    def move(self, device: torch.device) -> None:
        """Follow the model to a device, in place, as torch's optimizer holds these very tensors."""
        if self._settings.cpu_offload:
            return
        for tensor in (*self.masters.values(), *self._average.values()):
            tensor.data = tensor.data.to(device)
        for stepper in self._units:
            stepper.move(device)

    def _file(self, folder: Path, kind: str) -> Path:
        return folder / f"{kind}.safetensors"

    def save(self, folder: Path) -> None:
        masters = {name: master.detach().contiguous() for name, master in self.masters.items()}
        save_file(masters, self._file(folder, "model"))
        if self._average:
            save_file({name: mean.contiguous() for name, mean in self._average.items()}, self._file(folder, "average"))
        write_state(self._file(folder, "optimizer"), self._steppers)

    def _read(self, folder: Path, kind: str) -> Iterator[tuple[str, Tensor]]:
        return tensors_in(self._file(folder, kind))

    @torch.no_grad()
    def load(self, folder: Path, weights_only: bool) -> None:
        self._fill(self.masters, folder, "model")
        self._refresh_model()
        if self._average and any(folder.glob("average*.safetensors")):
            self._fill(self._average, folder, "average")
        elif self._average:
            logger.warning("The checkpoint has no EMA, so the EMA starts again from the actor.")
            self.keep_average()
        if not weights_only:
            self._load_state(folder)

    def _load_state(self, folder: Path) -> None:
        # Any rank's file describes what is no tensor.
        first = min(folder.glob("optimizer*.safetensors"), default=self._file(folder, "optimizer"))
        for stored, tensors, described in states_in(first, self._read(folder, "optimizer")):
            if (name := self._own_name(stored) or "") in self._steppers:
                self._steppers[name].restore(name, tensors, described)
            elif name in self.masters:
                raise split_otherwise(folder, name)

    def _own_name(self, stored: str) -> str | None:
        """Format 1 trained some vision models in their text-only class, and some with their towers, which give None."""
        if stored in self.masters or not self._text_only_names:
            return stored
        return self._text_only_names.get(stored, None if _OF_A_TOWER.search(stored) else stored)

    def _fill(self, tensors: dict[str, Tensor], folder: Path, kind: str) -> None:
        unread = dict(tensors)
        for stored, tensor in self._read(folder, kind):
            if (name := self._own_name(stored)) is None:
                continue
            if name not in unread or unread[name].shape != tensor.shape:
                raise other_architecture(folder)
            unread.pop(name).copy_(tensor)
        if unread:
            raise other_architecture(folder)


def trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def other_architecture(folder: Path) -> InputError:
    return InputError(f"The weights in {folder} are not those of this model's architecture and --lora-* settings.")


def split_otherwise(folder: Path, name: str) -> InputError:
    return InputError(f"The optimizer's `splits_into` gave another answer for {name} when {folder} was written.")


def master_of(weight: Tensor, config: Config) -> Tensor:
    return weight.detach().to("cpu", copy=True) if config.optim.cpu_offload else weight


class MasterOptimizer(Optimizer):
    def __init__(self, module: nn.Module, dtype: torch.dtype, context: RunContext) -> None:
        """Take a module whose trained weights are float32, and leave it computing in `dtype`."""
        parameters: dict[str, Tensor] = dict(trained_parameters(module))
        masters, self._sums = dict[str, Tensor](), dict[str, Tensor]()
        for name, parameter in parameters.items():
            masters[name] = master_of(parameter if dtype == torch.float32 else parameter.detach(), context.config)
            parameter.data = parameter.data.to(dtype)
            parameter.register_post_accumulate_grad_hook(partial(_add_gradient, self._sums, name))
        super().__init__(masters, parameters, weight_kinds(module), context)

    def _gradients(self) -> dict[str, Tensor]:
        return self._sums

    def _take_gradients(self) -> dict[str, Tensor]:
        return {name: self._sums.pop(name) for name in list(self._sums)}


def _add_gradient(sums: dict[str, Tensor], name: str, parameter: Tensor) -> None:
    """Micro-batches add up in float32."""
    assert parameter.grad is not None
    sums[name] = sums[name].add_(parameter.grad) if name in sums else parameter.grad.float()
    parameter.grad = None
