"""Datasets of the `datasets` library: on the Hugging Face Hub, or in a folder."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from loguru import logger

from miles_bundled_data.formats.arrow_rows import BATCH_ROWS, arrow_rows
from miles_bundled_data.formats.row import Row
from miles_core import InputError

_NAME = re.compile(r"(?P<name>[^:]+)(?::(?P<config>[^:]*)(?::(?P<split>.+))?)?")
_ON_THE_HUB = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|parquet|[ct]sv|txt|gz)$", re.IGNORECASE)


def _is_saved(folder: Path) -> bool:
    """Say whether `save_to_disk` wrote it."""
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def is_dataset(path: str) -> bool:
    if Path(path).exists():
        return _is_saved(Path(path))
    if not (parts := _NAME.fullmatch(path)):
        return False
    name = parts["name"]
    # A mistyped path is not to be looked for on the Hub.
    is_a_path = _FILE_SUFFIX.search(name) or Path(name).parent.exists()
    return Path(name).is_dir() or bool(_ON_THE_HUB.fullmatch(name) and (name != path or not is_a_path))


def dataset_rows(path: str, splits: Sequence[str]) -> Iterator[Row]:
    """Unless the path names a split, it is the only one, or the first that there is of `splits`."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{path} is no file. To read it as a Hugging Face dataset: pip install 'miles-core[datasets]'"
        ) from None
    parts = None if Path(path).exists() else _NAME.fullmatch(path)
    name, config, split = (parts["name"], parts["config"] or None, parts["split"]) if parts else (path, None, None)

    def chosen(offered: Sequence[str]) -> str:
        found = split or (offered[0] if len(offered) == 1 else next((s for s in splits if s in offered), None))
        if found is None or found not in offered:
            raise InputError(
                f"Name a split of {name}, as in {name}:{config or ''}:SPLIT. It has: {', '.join(offered)}."
            )
        logger.info("{}: reading the split {}.", name, found)
        return found

    try:
        dataset: Any
        if _is_saved(Path(name)):
            dataset = datasets.load_from_disk(name)
            if isinstance(dataset, dict):
                dataset = dataset[chosen(list(dataset))]
            elif config or split:
                raise InputError(f"{name} has no configs or splits. Give the folder alone.")
        else:
            split = split or chosen(datasets.get_dataset_split_names(name, config))
            dataset = datasets.load_dataset(name, config, split=split)
        tables = dataset.with_format("arrow").iter(BATCH_ROWS)
        yield from arrow_rows((batch for table in tables for batch in table.to_batches()), path)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{path} is no file, and cannot be read as a Hugging Face dataset, OWNER/NAME[:CONFIG[:SPLIT]]: "
            f"{error!s:.600}"
        ) from None
