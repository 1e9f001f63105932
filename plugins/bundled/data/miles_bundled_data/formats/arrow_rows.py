"""Parquet, and other rows that are held by Arrow."""

import base64
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from miles_bundled_vision import is_image_file

from miles_bundled_data.formats import row as limits
from miles_bundled_data.formats.json_rows import DECODER
from miles_bundled_data.formats.row import Row, too_deep, too_large
from miles_core import InputError

BATCH_ROWS = 1024
_BATCH_ROWS_WITH_FILES = 16


def _has_bytes(schema: Any) -> bool:
    return any("binary" in str(getattr(kind, "storage_type", kind)) for kind in schema.types)


def parquet_rows(file: Any, path: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Otherwise a whole row group is read at once, which may be all of a dataset's images.
        with pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            # One row group at a time: Arrow cannot read nested columns into several chunks.
            size = _BATCH_ROWS_WITH_FILES if _has_bytes(table.schema_arrow) else BATCH_ROWS
            groups = (table.iter_batches(size, [n], use_threads=False) for n in range(table.num_row_groups))
            yield from arrow_rows((batch for group in groups for batch in group), path)
    except (pyarrow.ArrowException, OSError, KeyError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def arrow_rows(batches: Iterable[Any], path: str) -> Iterator[Row]:
    """Rows are counted from 0, as data frames count them."""
    place, number = f"{path}, row", 0
    for batch in (own for whole in batches for own in _in_pieces(whole)):
        names, has_bytes = batch.schema.names, _has_bytes(batch.schema)
        if len(set(names)) < len(names):
            raise InputError(f"{path} has the column {max(names, key=names.count)!r:.80} twice.")
        for index in range(len(batch)) if batch.nbytes > limits.MAX_CHARACTERS else ():
            if batch.slice(index, 1).nbytes > limits.MAX_CHARACTERS:
                raise too_large(f"{place} {number + index}")
        columns = [_values(batch[name], f"{path}: the column {name!r:.80}", 1) for name in names]
        for values in zip(*columns, strict=True):
            yield Row(dict(zip(names, values, strict=True)), place, number, None, has_bytes and _holds_a_file(values))
            number += 1


def _in_pieces(batch: Any) -> list[Any]:
    size = _BATCH_ROWS_WITH_FILES
    return [batch.slice(start, size) for start in range(0, len(batch), size)] if _has_bytes(batch.schema) else [batch]


def _holds_a_file(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_a_file, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)


def _values(array: Any, origin: str, depth: int) -> list[Any]:
    """As JSON would give them, but for image files. Nested types are taken apart into whole arrays, for speed."""
    from pyarrow import types

    kind = array.type
    if depth > limits.MAX_DEPTH:
        raise too_deep(origin)
    if types.is_string(kind) or types.is_large_string(kind):
        return list(array.to_numpy(zero_copy_only=False).tolist())
    if types.is_integer(kind) or types.is_float64(kind) or types.is_boolean(kind):
        return list(array.to_pylist())
    if getattr(kind, "extension_name", None) == "arrow.json":
        return [None if text is None else DECODER.decode(text) for text in array.storage.to_pylist()]
    if types.is_floating(kind):
        # Widened as it is, the 0.1 of a float32 would be 0.10000000149.
        values: list[Any] = [float(str(number)) for number in array.to_numpy(zero_copy_only=False)]
    elif types.is_list(kind) or types.is_large_list(kind):
        items = iter(_values(array.flatten(), origin, depth + 1))
        values = [list(islice(items, length or 0)) for length in array.value_lengths().to_pylist()]
    elif types.is_struct(kind):
        values = [{} for _ in range(len(array))]
        for field, column in zip(kind, array.flatten(), strict=True):
            name = field.name
            # Arrow fills each struct with nulls for the keys of other rows, so those go.
            for struct, item in zip(values, _values(column, origin, depth + 1), strict=True):
                if item is not None:
                    struct[name] = item
    else:
        return [_plain(value) for value in array.to_pylist(maps_as_pydicts="strict")]
    if array.null_count:
        return [value if is_set else None for value, is_set in zip(values, array.is_valid().to_pylist(), strict=True)]
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        if is_image_file(value):
            return value
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return value if isinstance(value, str | int | float | None) else str(value)
