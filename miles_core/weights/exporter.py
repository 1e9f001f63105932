"""Writing the trainer's weights as a folder that others load."""

from pathlib import Path

from miles_core.plugins.parts import Part
from miles_core.specs.model import ModelKind
from miles_core.storage.write_errors import writing
from miles_core.training.controller import TrainerController
from miles_core.types.errors import InputError, MilesError


class Exporter:
    def __init__(self, controller: TrainerController, kind: Part[ModelKind], starting_model: str | None) -> None:
        self._controller, self._kind, self._starting_model = controller, kind, starting_model

    async def snapshot(self, folder: Path) -> Path:
        """Return a folder of the weights that engines get: this one, or the starting model if nothing trains."""
        if self._controller.has_weights:
            await self._export(folder, self._controller.roles.published)
            return folder
        if self._starting_model is None:
            raise InputError("There are no weights to take a snapshot of. Give --load or --hf-checkpoint.")
        return Path(self._starting_model)

    async def export_all(self, folder: Path) -> None:
        """Write the actor, with any other weights of its model in folders below, and check that each is complete."""
        for weights in (None, *self._controller.other_weights):
            await self._export(target := folder / (weights or ""), weights)
            if fault := await self._controller.export_fault(target):
                raise MilesError(f"The trainer's export is not a whole model, so it was not kept: {fault}.")

    async def _export(self, folder: Path, weights: str | None) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            await self._controller.export(folder, weights)
            with self._kind.blame():
                self._kind.value.finish_export(folder)
