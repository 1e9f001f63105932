"""Rows that a program holds: a dataset, a data frame, or dicts."""

import datetime
import decimal
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from miles_bundled_vision import ImageError, embedded_image, is_image_file, is_picture

from miles_bundled_data.formats.arrow_rows import BATCH_ROWS, arrow_rows
from miles_bundled_data.formats.row import Row, check_text, is_too_deep, too_deep
from miles_core import InputError

# While a row is copied, an object with this key holds the place of a file's bytes.
_FILE = "\0file"


def object_rows(data: Any, name: str, splits: Sequence[str]) -> Iterator[Row]:
    """Of a `DatasetDict`, the first of `splits` is read, or else the only one unless that is for training."""
    if isinstance(data, dict) and hasattr(data, "with_format"):
        only = list(data) if len(data) == 1 and "train" not in data else []
        if not (found := only or [split for split in splits if split in data]):
            raise InputError(f"Give one split of {name}. It has: {', '.join(data)}.")
        data = data[found[0]]
    # Arrow's own rows would lack what a transform makes of them.
    if isinstance(form := getattr(data, "format", None), dict) and form.get("type") != "custom":
        tables = data.with_format("arrow").iter(BATCH_ROWS)
        return arrow_rows((batch for table in tables for batch in table.to_batches()), name)
    if hasattr(data, "__arrow_c_stream__"):
        import pyarrow

        try:
            table = pyarrow.table(data)
        except (pyarrow.ArrowException, TypeError) as error:
            raise InputError(f"Cannot read {name}: {error}") from None
        # pandas adds an index that has no name as such a column.
        table = table.drop_columns([own for own in table.column_names if own.startswith("__index_level_")])
        return arrow_rows(table.to_batches(BATCH_ROWS), name)
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise InputError(f"Cannot read {name}. Give a path, a datasets.Dataset, a data frame, or a list of dicts.")
    return dict_rows(data, name)


def dict_rows(rows: Iterable[Any], name: str) -> Iterator[Row]:
    """Each is copied as JSON would hold it, since checkpoints and logs must. An image becomes its file's bytes."""
    for number, fields in enumerate(rows):
        origin = f"{name}, row {number}"
        if not isinstance(fields, Mapping):
            raise InputError(f"{origin} is {fields!r:.80}, not a dict of columns.")
        files: list[bytes] = []
        try:
            text = json.dumps(dict(fields), ensure_ascii=False, default=partial(_as_json, files))
        except RecursionError:
            raise too_deep(origin) from None
        except ImageError as error:
            raise InputError(f"{origin} holds an image that {error}.") from None
        except (TypeError, ValueError) as error:
            raise InputError(f"{origin} cannot be stored as JSON: {error}.") from None
        check_text(text, origin)
        if is_too_deep(copy := json.loads(text, object_hook=partial(_with_file, files) if files else None)):
            raise too_deep(origin)
        yield Row(copy, f"{name}, row", number, has_files=bool(files))


def _with_file(files: list[bytes], value: dict[str, Any]) -> Any:
    return files[value[_FILE]] if _FILE in value else value


def _as_json(files: list[bytes], value: Any) -> Any:
    if is_picture(value) or (isinstance(value, bytes) and is_image_file(value)):
        files.append(embedded_image(value))
        return {_FILE: len(files) - 1}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
