"""The contract of transports."""

from __future__ import annotations

import asyncio
import pickle
import shutil
import tempfile
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from miles_core.specs.weights import Weights
from miles_core.testing.contracts.base import Contract, check
from miles_core.testing.scripted import ScriptedEngine
from miles_core.testing.tiny import load_plain, shared_model

if TYPE_CHECKING:
    from torch import Tensor


def _awkward_tensors() -> dict[str, Tensor]:
    import torch

    generator = torch.Generator().manual_seed(0)
    return {
        "large.weight": torch.randn(700, 500, generator=generator),
        "half.weight": torch.randn(5, 3, generator=generator).bfloat16(),
        "transposed.weight": torch.randn(4, 6, generator=generator).T,
        "extremes.bias": torch.tensor([0.0, -0.0, 1e-45, 3e38, 1 + 2**-23]),
        "scalar": torch.tensor(0.1),
    }


def _bits(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return digests, as pytest would take hours to show the difference between the bytes."""
    import torch

    return {
        name: (
            tensor.dtype,
            tensor.shape,
            sha256(tensor.flatten().contiguous().view(torch.uint8).numpy().data).hexdigest(),
        )
        for name, tensor in tensors.items()
    }


def _weights(version: int, tensors: Mapping[str, Tensor]) -> Weights:
    async def run_sender(sender: Any) -> tuple[Any, list[str]]:
        try:
            sender = pickle.loads(pickle.dumps(sender))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise AssertionError(f"The sender may run in another process, so it must pickle: {error}") from None
        return pickle.loads(pickle.dumps(await asyncio.to_thread(sender, iter(tensors.items())))), list(tensors)

    return Weights(version, run_sender)


class _Forgetful(ScriptedEngine):
    async def load_weights(self, tensors: Mapping[str, Tensor]) -> Collection[str]:
        return await super().load_weights({name: tensor for name, tensor in tensors.items() if name != "scalar"})


class _Scripted:
    """It receives through `load_weights`."""

    def __init__(self) -> None:
        self.engine: Any = ScriptedEngine()
        self.tensors = _awkward_tensors()

    async def expect(self) -> None:
        self._sent = _bits(self.tensors)

    async def differences(self) -> Collection[str]:
        arrived = _bits(self.engine.weights)
        return [name for name in self._sent if arrived.get(name) != self._sent[name]]

    def with_one_to_ignore(self) -> tuple[dict[str, Tensor], Any]:
        return self.tensors, _Forgetful()


class _Real:
    """This is a started and paused engine, which compares what it holds with a folder."""

    def __init__(self, engine: Any, scratch: Path) -> None:
        self.engine, self._scratch = engine, scratch
        parameters = load_plain(shared_model(1)).named_parameters()
        # Stored by columns.
        self.tensors = {name: parameter.detach().t().contiguous().t() for name, parameter in parameters}

    async def expect(self) -> None:
        from safetensors.torch import save_file

        folder = Path(shutil.copytree(shared_model(), tempfile.mkdtemp(dir=self._scratch), dirs_exist_ok=True))
        save_file({name: tensor.contiguous() for name, tensor in self.tensors.items()}, folder / "model.safetensors")
        await self.engine.begin_check(folder)

    async def differences(self) -> Collection[str]:
        return list(await self.engine.end_check())

    def with_one_to_ignore(self) -> tuple[dict[str, Tensor], Any]:
        return self.tensors | {"scalar": _awkward_tensors()["scalar"]}, self.engine


class TransportContract(Contract):
    slot = "transport"
    needs_its_engine: bool = False
    """Make it true for one that goes around `load_weights`. It gets the chosen engine, which needs `begin_check`."""

    @asynccontextmanager
    async def _with_receiver(self) -> AsyncIterator[tuple[Any, _Scripted | _Real]]:
        async with self._opened() as (part, context):
            if not self.needs_its_engine:
                yield part, _Scripted()
                return
            engine = context.parts.one("engine").value
            await engine.start()
            await engine.pause()
            with tempfile.TemporaryDirectory() as scratch:
                yield part, _Real(engine, Path(scratch))

    @check
    async def test_delivers_every_tensor_bit_for_bit(self) -> None:
        """They have any type and layout and come version after version, and the trainer's stay as they are."""
        async with self._with_receiver() as (part, receiver):
            tensors = receiver.tensors
            # A resumed run does not start at version 0.
            for version in (5, 6, 8):
                sent = _bits(tensors)
                await receiver.expect()
                applied = await part(_weights(version, tensors), receiver.engine)
                differences = await receiver.differences()
                assert not differences, f"{', '.join(differences)} of version {version} did not arrive as sent."
                for name in tensors:
                    assert name in applied, f"It did not report {name} as applied."
                assert _bits(tensors) == sent, "It changed the trainer's tensors."
                # In place, as an optimizer does.
                next(iter(tensors.values()))[version] *= 1 + 2**-22
                next(tensor for tensor in tensors.values() if tensor.ndim == 1).neg_()

    @check
    async def test_reports_only_what_the_engine_applied(self) -> None:
        """Or an engine could keep old weights unnoticed."""
        async with self._with_receiver() as (part, receiver):
            tensors, engine = receiver.with_one_to_ignore()
            (applied,) = await asyncio.gather(part(_weights(0, tensors), engine), return_exceptions=True)
        assert isinstance(applied, BaseException) or "scalar" not in applied, (
            "It reported a tensor that the engine ignored. Return what engine.load_weights returns."
        )
