"""Which column holds what, and the checks on a row that need no tokenizer."""

import json
import re
from dataclasses import dataclass
from typing import Any

from loguru import logger
from miles_bundled_vision import is_image_file

from miles_bundled_data.conventions import whole_prompt, with_schemas_decoded, with_usual_roles
from miles_bundled_data.formats.decimals import with_decimal_point
from miles_bundled_data.formats.row import Notation, Row, folded
from miles_bundled_data.image_places import PLACEHOLDER, has_parts, in_order
from miles_bundled_data.nested import (
    IMAGE_SUFFIXES,
    Chat,
    chat_or_same,
    checked_prompt,
    from_text,
    holds_something,
    is_missing,
    names_images,
    names_media,
    plain_text,
)
from miles_bundled_data.settings import INPUT_KEYS, LABEL_KEYS, METADATA_KEYS, SHAREGPT_KEYS, DataSettings
from miles_core import InputError

KeyPath = tuple[str, ...]
_MISSING: Any = object()
# Data that was prepared for verl or TRL often keeps the text that its `prompt` was made from.
_GIVE_WAY_TO_PROMPT = {"question", "problem", "query"}
# The columns that hold the rest of a prompt, in the rows of Alpaca and Dolly, and beside a chat.
_COMPANIONS = {"instruction": ("input", "context", "system", "history")} | dict.fromkeys(
    ("messages", *SHAREGPT_KEYS), ("system",)
)
_SCHEMAS_AS_TEXT = re.compile(r"\s*\[\s*[{\]]")
_MOST_LAYOUTS = 4096


@dataclass(slots=True)
class Example:
    row: Row
    content: str | Chat
    """A text that is to get the chat template is a chat already."""
    label: Any
    metadata: dict[str, Any]
    tools: Any
    template_variables: dict[str, Any]
    columns: dict[str, Any]
    """It holds the row's fields, with numbers as in the label."""
    image_cells: dict[str, Any] | None = None
    """It holds the image columns that have a value. It is None if the row has no image left to load, anywhere."""
    has_image_column: bool = False
    files: dict[str, bytes] | None = None
    """Once its images are loaded, these are their files by digest."""

    @property
    def origin(self) -> str:
        return self.row.origin


@dataclass(frozen=True)
class _Layout:
    """It says where things are in the rows that have one set of columns."""

    content: KeyPath | None
    label: KeyPath | None
    metadata: KeyPath | None
    tools: KeyPath | None
    template_variables: KeyPath | None
    others: list[str]
    companions: list[str]
    media: list[str]
    """These columns are named as audio or video."""
    images: dict[str, KeyPath]


def _column(row: Row, name: str) -> str | None:
    if name in row.fields:
        return name
    matches = [column for column in row.fields if folded(column) == folded(name)]
    if len(matches) > 1:
        raise InputError(f"{row.origin} has both {matches[0]!r} and {matches[1]!r}. Name the one to read exactly.")
    return matches[0] if matches else None


def _path(row: Row, key: str) -> KeyPath | None:
    if (whole := _column(row, key)) is not None:
        return (whole,)
    head, *rest = key.split(".")
    return None if (column := _column(row, head)) is None else (column, *rest)


def _at(row: Row, path: KeyPath) -> Any:
    value = row.fields[path[0]]
    for part in path[1:]:
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = from_text(value)
        if not isinstance(value, dict) or part not in value:
            return _MISSING
        value = value[part]
    return value


def find(row: Row, *keys: str) -> KeyPath | None:
    """Return the first that the row has of these columns, or nested values such as `reward_model.ground_truth`."""
    for key in keys:
        try:
            if (path := _path(row, key)) and _at(row, path) is not _MISSING:
                return path
        except ValueError as error:
            raise InputError(f"{row.origin}: {key.partition('.')[0]!r} {error}.") from None
    return None


def _lacks(row: Row, key: str, flag: str) -> InputError:
    return InputError(f"{row.origin} has no {key!r} ({flag}). It has: {', '.join(row.fields):.500}.")


class Columns:
    """They are chosen by the first row, and then required of all. With a `response` column, a prompt is optional.

    With `for_rewards`, a label is a value to compare with. Otherwise it is a reply to learn, and stays as typed.
    """

    def __init__(
        self, first: Row, settings: DataSettings, path: str, response: str | None = None, for_rewards: bool = True
    ) -> None:
        self._for_rewards = for_rewards
        self._settings, self._response, self._first = settings, response, first.origin
        self._label_keys = [key for key in LABEL_KEYS if key != folded(response or "")]
        self._input = settings.input_key or self._guess_input(first)
        self._label = settings.label_key or ".".join(find(first, *self._label_keys) or ()) or None
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        for key, flag in ((settings.tool_key, "--tool-key"), (settings.metadata_key, "--metadata-key")):
            if key and not find(first, key):
                raise _lacks(first, key, flag)
        self._unseen_keys = set(settings.image_keys or ())
        layout = self._layout(first)
        self._has_image_column = bool(layout.images or settings.image_keys)
        self._warn_of_images(first, layout)
        found = {"prompt": layout.content, "label": layout.label, "metadata": layout.metadata}
        found["tools"] = layout.tools if self.example(first).tools else None
        found["images"] = (", ".join(layout.images),) if layout.images and settings.image_keys is None else None
        given = (settings.input_key, settings.label_key, settings.metadata_key, settings.tool_key)
        chosen = {what: ".".join(keys) for what, keys in found.items() if keys}
        if not self._label or set(chosen.values()) - set(given):
            listing = ", ".join(f"the {what} in {key!r}" for what, key in chosen.items())
            logger.info("{}: found {}{}.", path, listing or "no prompt", "" if self._label else ", and no label")

    def check_image_keys(self) -> None:
        """Call it after the last row, since a row without images may lack their column."""
        for key in self._unseen_keys:
            raise InputError(f"Neither {self._first} nor any row after it has {key!r} (--multimodal-keys).")

    def _warn_of_images(self, row: Row, layout: _Layout) -> None:
        for column in layout.others if not layout.images and self._settings.image_keys is None else ():
            value = row.fields[column]
            value = value[0] if isinstance(value, list) and value else value
            value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
            if is_image_file(value) or (isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES)):
                logger.warning(
                    "{} has an image in {!r}, which the model is not shown. To show it: --multimodal-keys '{}'",
                    row.origin,
                    column,
                    json.dumps({"image": column}),
                )

    def _guess_input(self, row: Row) -> str | None:
        found = {key: column for key in INPUT_KEYS if (column := _column(row, key)) is not None}
        if "prompt" in found:
            found = {key: column for key, column in found.items() if key not in _GIVE_WAY_TO_PROMPT}
        if "instruction" in found:
            found.pop("input", None)
        found = {key: column for key, column in found.items() if key not in SHAREGPT_KEYS} or found
        if len(found) > 1 or (not found and self._response is None):
            listing = ", ".join(found.values() or row.fields)
            raise InputError(
                f"{row.origin}: say with --input-key which of these columns is the prompt: {listing:.500}."
            )
        return next(iter(found.values()), None)

    def _layout(self, row: Row) -> _Layout:
        def required(key: str | None, flag: str) -> KeyPath | None:
            if key and (path := _path(row, key)) is None:
                raise _lacks(row, key, flag)
            return path if key else None

        settings = self._settings
        if self._label is None and (label := find(row, *self._label_keys)):
            raise InputError(f"{self._first} has no {'.'.join(label)!r}, but {row.origin} has. Give it one, or null.")
        paths = (
            required(self._input, "--input-key"),
            required(self._label, "--label-key"),
            _path(row, settings.metadata_key) if settings.metadata_key else find(row, *METADATA_KEYS),
            _path(row, settings.tool_key or "tools"),
            _path(row, "chat_template_kwargs"),
        )
        taken = {path[0] for path in paths if path and len(path) == 1} | {self._response}
        others = [column for column in row.fields if column not in taken]
        companions = _COMPANIONS.get(folded(self._input or ""), ())
        # A response that is given needs no model to see them.
        media = [column for column in others if names_media(column) and self._response is None]
        keys = settings.image_keys
        keys = list(filter(names_images, others)) if keys is None else keys
        images = {".".join(path): path for key in keys if (path := _path(row, key))}
        self._unseen_keys -= {key for key in keys if _path(row, key)}
        media = [own for own in media if not names_images(own) and own not in {path[0] for path in images.values()}]
        return _Layout(*paths, others, [column for column in others if folded(column) in companions], media, images)

    def _layout_of(self, row: Row) -> _Layout:
        if (layout := self._layouts.get(columns := tuple(row.fields))) is None:
            if len(self._layouts) > _MOST_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[columns] = self._layout(row)
        return layout

    def example(self, row: Row) -> Example:
        """Return what the row means, by the conventions of its format."""
        example, layout = self.as_written(row), self._layout_of(row)
        for column in layout.media:
            if holds_something(row.fields[column]):
                raise InputError(
                    f"{row.origin} has {column!r}, but the model is shown only text and images, and would "
                    "train without it. If it is not for the model, move it into the row's metadata, or rename it."
                )
        try:
            if path := layout.content:
                if layout.companions:
                    companions = {folded(column): row.fields[column] for column in layout.companions}
                    as_chat = not isinstance(example.content, str)
                    example.content = whole_prompt(checked_prompt(_at(row, path)), companions, as_chat)
                if not isinstance(example.content, str):
                    example.content = with_usual_roles(example.content)
            if (path := layout.tools) and example.tools:
                example.tools = with_schemas_decoded(example.tools)
            if row.notations and self._for_rewards:
                path = layout.label
                _use_decimal_points(example, row.notations, layout)
        except ValueError as error:
            raise InputError(f"{row.origin}: {'.'.join(path or ())!r} {error}.") from None
        if layout.images or self._has_image_column or row.has_files or has_parts(example.content):
            self._find_images(example, layout)
        return example

    def _find_images(self, example: Example, layout: _Layout) -> None:
        row = example.row
        try:
            cells = {key: _at(row, path) for key, path in layout.images.items()}
            filled = [key for key, cell in cells.items() if cell is not _MISSING and holds_something(cell)]
            filled = in_order(filled) if self._settings.image_keys is None else filled
        except ValueError as error:
            raise InputError(f"{row.origin} {error}.") from None
        example.has_image_column = bool(layout.images) or self._has_image_column
        if filled or row.has_files or has_parts(example.content) or PLACEHOLDER in plain_text(example.content):
            example.image_cells = {key: cells[key] for key in filled}

    def as_written(self, row: Row) -> Example:
        """Return what the chosen columns hold.

        Checkpoints know a row by this, so a change to it stops them from resuming.
        """
        fields, settings, layout = row.fields, self._settings, self._layout_of(row)
        content: str | Chat = ""
        label = tools = None
        metadata = {name: fields[name] for name in layout.others if fields[name] is not None} if layout.others else {}
        variables: dict[str, Any] = {}
        try:
            if path := layout.content:
                content = checked_prompt(self._required(row, path, "--input-key"))
            if path := layout.label:
                label = chat_or_same(self._required(row, path, "--label-key"))
            if path := layout.metadata:
                metadata |= _nested(_at(row, path), dict, "an object (--metadata-key)")
            if path := layout.template_variables:
                variables = _nested(_at(row, path), dict, "an object")
            if path := layout.tools:
                if settings.tool_key or _holds_schemas(value := _at(row, path)):
                    tools = _tools(_at(row, path))
                elif value:
                    metadata.setdefault(path[0], value)
        except ValueError as error:
            raise InputError(f"{row.origin}: {'.'.join(path or ())!r} {error}.") from None
        if (settings.apply_chat_template or tools) and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        return Example(row, content, label, metadata, tools, variables, fields)

    @staticmethod
    def _required(row: Row, path: KeyPath, flag: str) -> Any:
        if (value := row.fields[path[0]] if len(path) == 1 else _at(row, path)) is _MISSING:
            raise _lacks(row, ".".join(path), flag)
        return value


def _use_decimal_points(example: Example, notations: dict[str, Notation], layout: _Layout) -> None:
    """Replace decimal commas in the label, and in columns of nothing but such numbers. It may raise ValueError."""
    cells = example.row.fields
    numbers = {
        column: with_decimal_point(cells[column], notation)
        for column, notation in notations.items()
        if notation.comma and not notation.point and not notation.has_text
    }
    if layout.label and (column := layout.label[0]) in notations and example.label == cells[column]:
        numbers[column] = example.label = with_decimal_point(example.label, notations[column])
    example.columns = cells | numbers
    for column in layout.others:
        # The metadata's own entry of that name goes before the column.
        if column in numbers and example.metadata[column] == cells[column]:
            example.metadata[column] = numbers[column]


def _nested(value: Any, kind: type, wanted: str) -> Any:
    if isinstance(value, str):
        value = from_text(value) if value.strip() else None
    if is_missing(value) or value is _MISSING:
        return kind()
    if not isinstance(value, kind):
        raise ValueError(f"must be {wanted}, not {value!r:.80}")
    return value


def _holds_schemas(value: Any) -> bool:
    """A column that is merely called `tools` may hold anything."""
    if isinstance(value, str):
        return bool(_SCHEMAS_AS_TEXT.match(value))
    return isinstance(value, list) and any(isinstance(item, dict) or str(item).startswith("{") for item in value)


def _tools(value: Any) -> list[Any] | None:
    wanted = "a list of tool schemas (--tool-key)"
    return [_nested(item, dict, wanted) for item in _nested(value, list, wanted)] or None
