"""Where an episode keeps its image, for rewards and observers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from miles_core import Episode, InputError

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

OUTPUT = "output"


@dataclass(frozen=True)
class Output:
    """It is `episode.metadata["output"]`. The `sample` of a function in upstream's form has its attributes too."""

    generated_image: Image = field(repr=False)

    @property
    def generated_output(self) -> Tensor:
        """This is Miles-diffusion's form: [channel, frame, height, width], from 0 to 1."""
        import numpy
        import torch

        return torch.from_numpy(numpy.array(self.generated_image)).permute(2, 0, 1)[:, None] / 255


def generated_image(episode: Episode) -> Image:
    """Return a copy of the RGB image that the episode drew."""
    if not isinstance(output := episode.metadata.get(OUTPUT), Output):
        raise InputError("This reward needs an image, and the episode has drawn none.")
    return output.generated_image.copy()
