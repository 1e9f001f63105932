"""A model's vision tower, with the cache that lets a frozen one run once for an image."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from miles_bundled_vision import Images, Processor, processor_of, tower_may_change, vision_settings
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from miles_bundled_torch.family import Family
from miles_core import Config, RunContext


def tower_parameters(module: Any, backbone: Any) -> list[Any]:
    """Return the weights that text never reaches, which include the projector's."""
    if module.config.get_text_config() is module.config:
        return []
    of_text = {own for part in (backbone, module.get_output_embeddings()) for own in part.parameters()}
    return [own for own in module.parameters() if own not in of_text]


class _Cache:
    """It keeps features on the host, and drops those that were used longest ago."""

    def __init__(self, config: Config) -> None:
        # Held, so that no other config gets its id.
        self._config, self._size, self._features = config, 0, OrderedDict[str, Tensor]()

    def get(self, digest: str) -> Tensor | None:
        if digest in self._features:
            self._features.move_to_end(digest)
        return self._features.get(digest)

    def put(self, digest: str, features: Tensor) -> None:
        with torch.inference_mode(False):
            # A trainer cannot use the tensors of an engine's inference mode.
            self._features[digest] = features.to("cpu", copy=True)
        self._size += features.nbytes
        while self._size > vision_settings(self._config).cache_gib * 2**30:
            self._size -= self._features.popitem(last=False)[1].nbytes


_shared: WeakValueDictionary[Hashable, _Cache] = WeakValueDictionary()


class Tower:
    """Each image goes through it alone, so its features depend neither on the batch nor on what is cached."""

    def __init__(
        self, module: Any, family: Family, path: str, context: RunContext, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._module, self._family, self._path, self._config = module, family, path, context.config
        self._device, self._dtype, self._images = device, dtype, Images(context)
        self._cache = _Cache(self._config)
        self._is_trained = any(own.requires_grad for own in self.parameters())

    @cached_property
    def processor(self) -> Processor:
        return processor_of(self._path, self._config)

    def parameters(self) -> list[Any]:
        """They are looked up each time, since FSDP swaps them."""
        return tower_parameters(self._module, self._family.backbone(self._module))

    def share_features(self) -> None:
        """Use one cache with the run's other models of this path, unless training or an adapter may change it."""
        if not tower_may_change(self._config):
            self._cache = _shared.setdefault((id(self._config), self._path, self._device), self._cache)

    def note_new_weights(self) -> None:
        if self._cache not in _shared.values():
            self._cache = _Cache(self._config)

    def features(self, digest: str) -> Tensor:
        """Return [placeholders, width] on the device."""
        if (kept := self._cache.get(digest)) is not None:
            return kept.to(self._device)
        pixels = self.processor.pixels(self._images.open(digest))
        pixels = {
            n: own.to(self._device, self._dtype if own.is_floating_point() else None) for n, own in pixels.items()
        }
        encode = partial(self._family.image_features, self._module, pixels)
        if self._is_trained:
            if torch.is_grad_enabled() and self._config.train.recompute != "none":
                # So that the activations of only one image are held at a time.
                encode = partial(checkpoint, encode, use_reentrant=False, preserve_rng_state=False)
            return encode()
        with self._in_the_runs_type():
            self._cache.put(digest, features := encode())
        return features

    @contextmanager
    def _in_the_runs_type(self) -> Iterator[None]:
        """A trainer holds a frozen tower in float32, to export it unchanged, but must compute as the engine does."""
        wider = {own: own.data for own in self.parameters() if own.dtype.itemsize > self._dtype.itemsize}
        try:
            for parameter, data in wider.items():
                parameter.data = data.to(self._dtype)
            yield
        finally:
            for parameter, data in wider.items():
                parameter.data = data
