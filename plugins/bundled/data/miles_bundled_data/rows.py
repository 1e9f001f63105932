"""From what the user named to its rows: finding the files, and telling their formats apart."""

import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from loguru import logger

from miles_bundled_data.formats.arrow_rows import parquet_rows
from miles_bundled_data.formats.dataset_rows import dataset_rows, is_dataset
from miles_bundled_data.formats.json_rows import json_rows
from miles_bundled_data.formats.object_rows import dict_rows, object_rows
from miles_bundled_data.formats.row import Row
from miles_bundled_data.formats.table_rows import table_rows
from miles_bundled_data.names import label_of
from miles_bundled_data.nested import IMAGE_SUFFIXES
from miles_core import InputError, RunContext, passed_object

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_SUFFIXES = (*_JSON, *_TABLES, ".parquet")
_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(test)|(val)(?:id|idation)?|(dev)|(eval)|(held)[_-]?out)(?![a-z])")
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file. Give the folder that save_to_disk wrote, or save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
}


class DataReader(Protocol):
    """A reader gives rows that are in no file, for paths of its own such as `NAME:CHOICE`."""

    def rows(self, path: str, held_out: bool, /) -> Iterable[Mapping[str, Any]] | None:
        """Return None for another's path. `held_out` asks for rows to evaluate on. A resume must get the same again."""


def read_rows(
    path: str,
    likely_columns: Collection[str] = (),
    splits: Sequence[str] = ("train",),
    context: RunContext | None = None,
) -> Iterator[Row]:
    """`likely_columns` help to find a table's header. Of a dataset with several splits, one of `splits` is read.

    With a `context`, the run's readers are asked first.
    """
    offers = (own.rows(path, splits[0] != "train") for own in (context.built("data_reader") if context else ()))
    try:
        if (data := passed_object(path)) is not None:
            readers = [object_rows(data, label_of(path), splits)]
        elif (offered := next((rows for rows in offers if rows is not None), None)) is not None:
            readers = [dict_rows(offered, path)]
        elif is_dataset(path):
            readers = [dataset_rows(path, splits)]
        else:
            readers = [_file_rows(file, likely_columns) for file in _files_of(path)]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the data {path}: {getattr(error, 'strerror', None) or error}.") from None
    is_empty = True
    for rows in readers:
        if (first := next(rows, None)) is not None:
            is_empty = False
            yield first
            yield from rows
    if is_empty:
        raise InputError(f"The data {label_of(path)} has no rows.")


def _suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


def _files_of(path: str) -> list[str]:
    if Path(path).is_dir():
        files = _in_folder(path)
    elif not Path(path).exists() and glob.escape(path) != path:
        files = _matching(str(Path(path).expanduser()))
        if not files:
            raise InputError(f"No data file matches {path}.")
    elif not Path(path).exists() and (plugin := re.match(r"(\w\w+):\w", path)):
        raise InputError(f"There is no file {path}. If a plugin reads it, load that, as with --plugin {plugin[1]}.")
    else:
        return [path]
    logger.info("{}: reading {}.", path, _some_of(files))
    return files


def _matching(pattern: str) -> list[str]:
    """In the order of their names, with part-2 before part-10."""

    def natural(name: str) -> tuple[list[Any], str]:
        return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", name))], name

    return sorted((name for name in glob.glob(pattern, recursive=True) if not Path(name).is_dir()), key=natural)


def _in_folder(folder: str) -> list[str]:
    found = _matching(f"{glob.escape(folder.rstrip('/'))}/**/*")
    files = [name for name in found if _suffix(name) in _SUFFIXES]
    if not files:
        raise InputError(f"The folder {folder} holds no data file: none ends in {', '.join(_SUFFIXES)}.")
    if others := [name for name in found if _suffix(name) not in (*_SUFFIXES, *IMAGE_SUFFIXES)]:
        logger.warning("{}: not reading {}, by the ending.", folder, _some_of(others))
    by_split = {
        m.lastindex: name for name in files if (m := _SPLIT.search(str(Path(name).relative_to(folder)).lower()))
    }
    if len(by_split) > 1:
        raise InputError(
            f"The folder {folder} holds several splits: {', '.join(by_split.values())}. "
            f"Give a file or a glob, such as '{Path(folder, '**', 'train*')}'."
        )
    return files


def _some_of(files: list[str]) -> str:
    names = ", ".join(Path(file).name for file in files[:3])
    return f"{names} and {len(files) - 3} more files" if len(files) > 3 else names


def _file_rows(path: str, likely_columns: Collection[str]) -> Iterator[Row]:
    if _suffix(path) in (".yaml", ".yml"):
        raise InputError(f"{path} looks like a config. Give a data file here, such as the one in its data.path.")
    try:
        with ExitStack() as stack:
            # Opened once and only peeked at, so that a pipe can be read too.
            file: Any = stack.enter_context(open(path, "rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            start: bytes = file.peek(256)[:256]
            for magic, what in _UNSUPPORTED.items():
                if start.startswith(magic):
                    raise InputError(f"{path} is {what}.")
            suffix, encoding = _suffix(path), json.detect_encoding(start)
            is_json = start.decode(encoding, "ignore").lstrip().startswith(("{", "["))
            if start.startswith(b"PAR1") or (suffix == ".parquet" and not is_json):
                yield from parquet_rows(file, path)
                return
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            text = stack.enter_context(io.TextIOWrapper(file, encoding, errors))
            if suffix in _JSON or (is_json and suffix not in _TABLES):
                yield from json_rows(text, path)
            else:
                yield from table_rows(text, path, likely_columns, "\t,;|" if suffix == ".tsv" else ",;\t|")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"Cannot read the data file {path}: {getattr(error, 'strerror', None) or error}.") from None
