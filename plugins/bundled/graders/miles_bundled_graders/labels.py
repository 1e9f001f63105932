"""What a label says."""

from contextlib import suppress
from typing import Any

from miles_bundled_data import from_text

_SPREADSHEET_ERRORS = frozenset(("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"))


def entries(label: Any) -> list[Any]:
    """Return the entries of a label that is a list, also in a table's cell, or else the label alone."""
    if isinstance(label, str) and label.startswith(('["', "['")):
        with suppress(ValueError):
            label = from_text(label)
    return label if isinstance(label, list) else [label]


def label_text(label: Any) -> str:
    """Return the one answer that a label holds: all of it, or what follows the `####` of a worked solution."""
    texts = {_text(entry) for entry in entries(label) or [""]}
    if len(texts) > 1:
        raise ValueError(
            f"the label {label!r:.80} lists several answers, which could be alternatives or parts of one. "
            "Give one alternative, or join the parts with commas."
        )
    return texts.pop()


def _text(label: Any) -> str:
    if label is None:
        raise ValueError("it has no label. Name the column with --label-key.")
    if isinstance(label, bool) or not isinstance(label, (str, int, float)) or label != label:
        raise ValueError(f"the label {label!r:.80} is neither a text nor a number.")
    if not (text := str(label).rpartition("####")[2].strip()):
        raise ValueError("the label is empty.")
    if text in _SPREADSHEET_ERRORS:
        raise ValueError(f"the label {text} is a spreadsheet's error.")
    return text
