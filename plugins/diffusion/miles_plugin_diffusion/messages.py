"""What an episode asks of the engine, and what it gets back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from miles_core import Generation, Record, Segment

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Job:
    """Requests with the same job that arrive together are one batch."""

    prompt: str
    group_seed: int
    steps: int
    noisy_steps: range = range(0)
    """These denoising steps get noise, and each becomes a position."""
    sde_type: str = "sde"
    noise_level: float = 0.0
    renoised: int = 0
    """The finished latent is noised again to this many of the first sigmas, and each becomes a position."""
    image: bytes | None = field(default=None, repr=False)
    """This image file takes the place of a drawn image. It is noised to one random sigma, which is its position."""
    is_probe: bool = False
    """The trainer is waiting for it, and nobody wants its image."""


@dataclass(frozen=True)
class ImageRequest:
    job: Job
    seed: int


@dataclass(frozen=True)
class Drawn(Generation):
    image: Image | None = None
    conditioning: Mapping[str, Record] = field(default_factory=dict)
    """A group's replies share these records, so that they take memory only once."""


def segments_of(reply: Generation) -> list[Segment]:
    """Give each position a segment. It depends on nothing but its own records, so trainers can batch it freely."""
    assert isinstance(reply, Drawn)
    segments = []
    for place, (logprob, version) in enumerate(zip(reply.logprobs, reply.versions or (), strict=True)):
        records = {name: Record(0, own.values[place : place + 1]) for name, own in reply.records.items()}
        segments.append(segment := Segment([], records={name: [own] for name, own in reply.conditioning.items()}))
        segment.append(Generation([], [logprob], "stop", [version], records=records))
    return segments
