"""Resolving a config's `${...}` within the limits, and noting which values come from the environment."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_parser import parse

from miles_core.config.limits import MAX_CHAIN, Size, check_depth
from miles_core.config.saving import FromEnvironment
from miles_core.types.errors import InputError
from miles_core.types.redaction import HIDDEN

# References to shorter texts cannot add up to much, as there is a limit on references.
_SHORT_TEXT = 1000
# Private-use characters set a stand-in apart from any text.
_STAND_IN = re.compile("\ue000([0-9]+)\ue001")


def resolve_interpolations(config: Container, origin: str) -> Any:
    """Return the config in plain containers. A value that the environment went into comes as a `FromEnvironment`."""
    content = OmegaConf.to_container(config, resolve=False)
    values = _Resolution(content, origin).values()
    reads: list[str] = []

    def with_stand_ins(text: str) -> str:
        if "oc.env" not in text or "${" not in text:
            return text
        pieces = [piece.getText() for piece in _pieces(parse(text))]
        for index, piece in enumerate(pieces):
            if piece.startswith("${") and "oc.env" in piece:
                pieces[index] = f"${{miles.stand_in:{len(reads)}}}"
                reads.append(piece)
        return "".join(pieces)

    # Resolving once more, with a stand-in for each read of the environment, shows where references carry it.
    masked = _map_texts(content, with_stand_ins)
    return _marked(values, _Resolution(masked, origin).values(or_else=HIDDEN), reads) if reads else values


def _marked(value: Any, masked: Any, reads: list[str]) -> Any:
    if isinstance(value, dict):
        entries = masked if isinstance(masked, dict) else {}
        return {key: _marked(item, entries.get(key, HIDDEN), reads) for key, item in value.items()}
    if isinstance(value, list) and isinstance(masked, list) and len(value) == len(masked):
        return [_marked(item, own, reads) for item, own in zip(value, masked, strict=True)]
    if value == masked or repr(value) == repr(masked):
        return value
    parts = _STAND_IN.split(masked) if isinstance(masked, str) else [""]
    parts[1::2] = [reads[int(number)] for number in parts[1::2] if int(number) < len(reads)]
    found = FromEnvironment(value, tuple(parts))
    try:
        # It is saved without the rest of this file, so it must stand on its own.
        if len(parts) > 1 and _Resolution({"alone": found.spelling}, "").values() == {"alone": value}:
            return found
    except (OmegaConfBaseException, InputError):
        pass
    is_default = found.variables and not os.environ.keys() & found.variables
    return value if is_default or isinstance(value, int | float | None) else FromEnvironment(value, (HIDDEN,))


def _pieces(tree: Any) -> list[Any]:
    """Return the interpolations of a parsed text, and the literal texts between them."""
    return list(tree.getChild(0).getChildren())


def _map_texts(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_texts(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(item, function) for item in value]
    return function(value) if isinstance(value, str) else value


@dataclass
class _Text:
    source: str
    is_resolving: bool = False
    result: tuple[Any] | None = None


class _Resolution:
    """OmegaConf puts no bound on its work. So each text that could grow is read through a resolver that counts."""

    def __init__(self, content: Any, origin: str) -> None:
        self._origin, self._read, self._made = origin, Size(), Size()
        self._texts: list[_Text] = []
        self._refusal: InputError | None = None
        self._root = OmegaConf.create(_map_texts(content, self._behind_the_resolver))
        OmegaConf.get_cache(self._root)["miles"] = self

    def _behind_the_resolver(self, text: str) -> str:
        if "${" not in text and len(text) <= _SHORT_TEXT:
            return text
        self._texts.append(_Text(text))
        return f"${{miles.text:{len(self._texts) - 1}}}"

    def read(self, number: int, parent: Container, node: Any) -> Any:
        try:
            value = self._resolved(self._texts[number], parent, node)
            length = 0 if isinstance(value, Container) else len(str(value))
            self._read.add(f"{self._origin}: resolving ${{...}}", nodes=1, characters=length)
        except InputError as error:
            # OmegaConf wraps the error once for each reference on the way, and oc.select may swallow it.
            self._refusal = self._refusal or error
            raise
        return value

    def _resolved(self, text: _Text, parent: Container, node: Any) -> Any:
        if "${" not in text.source:
            return text.source
        if text.result is None:
            if text.is_resolving:
                raise InputError(f"{self._origin}: {text.source:.80} refers to itself.")
            if sum(own.is_resolving for own in self._texts) >= MAX_CHAIN:
                raise InputError(f"{self._origin} has a chain of references above the limit of {MAX_CHAIN}.")
            text.is_resolving = True
            try:
                tree = parse(text.source)
                pieces = _pieces(tree)
                for piece in pieces if len(pieces) > 1 else ():
                    if piece.getText().startswith("${"):
                        self._count_if_spelt_out(parent.resolve_parse_tree(piece, node=node), piece.getText())
                value = parent.resolve_parse_tree(tree, node=node)
            finally:
                text.is_resolving = False
            if "oc.create" in text.source and isinstance(value, Container) and "${" in str(value):
                raise InputError(f"{self._origin}: what oc.create makes may hold no ${{...}} of its own.")
            text.result = (value,)
        return text.result[0]

    def _count_if_spelt_out(self, value: Any, reference: str) -> None:
        """Within a text, a list or a map stands for its own spelling."""
        if isinstance(value, Container):
            if "${" in (spelling := str(value)):
                raise InputError(f"{self._origin}: {reference:.80} is a list or a map that cannot be part of a text.")
            self._read.add(f"{self._origin}: resolving ${{...}}", interpolated_characters=len(spelling))

    def values(self, or_else: str | None = None) -> Any:
        """Return plain containers. With `or_else`, that text replaces each value that cannot be resolved."""
        place = f"{self._origin}: resolving ${{...}}"
        # By id, with the container itself so that the id stays its own.
        done: dict[int, tuple[Container, Any]] = {}

        def plain(container: Any, depth: int) -> Any:
            if id(container) in done:
                self._made.add_value(place, done[id(container)][1], depth - 1)
                return done[id(container)][1]
            check_depth(f"{self._origin}, with its ${{...}} resolved,", depth)
            is_map, entries = isinstance(container, DictConfig), {}
            for key in container.keys() if is_map else range(len(container)):
                try:
                    value = "???" if OmegaConf.is_missing(container, key) else container[key]
                except OmegaConfBaseException as error:
                    if or_else is None:
                        raise self._refusal or error from None
                    value = or_else
                if isinstance(value, Container):
                    self._made.add(place, nodes=1)
                    entries[key] = plain(value, depth + 1)
                else:
                    self._made.add_value(place, value)
                    entries[key] = str(value) if isinstance(value, str) else value
            done[id(container)] = container, entries if is_map else list(entries.values())
            return done[id(container)][1]

        return plain(self._root, 1)


def _read_text(number: int, *, _root_: Any, _parent_: Container, _node_: Any) -> Any:
    return OmegaConf.get_cache(_root_)["miles"].read(number, _parent_, _node_)


OmegaConf.register_resolver("miles.text", _read_text, replace=True, annotation_validation="off")
OmegaConf.register_resolver("miles.stand_in", lambda number: f"\ue000{number}\ue001", replace=True)
