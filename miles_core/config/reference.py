"""`--help` and the reference page, both written from the declarations."""

import inspect
import textwrap
from collections.abc import Sequence

from miles_core.config.catalog import Catalog, Section
from miles_core.config.settings import Setting

_PAGE_HEAD = """\
# Settings

Written by `make docs` from the declarations in the code. [Configuration](configuration.md) says how files, flags
and keys combine. A setting marked *fixed* may not change when a run is resumed.
"""


def help_text(catalog: Catalog, section_names: Sequence[str], main_flags: Sequence[str] = ()) -> str:
    """The main flags come first, and then the sections in the order given."""
    main = [catalog.by_flag[flag] for flag in main_flags if flag in catalog.by_flag]
    lines = ["", "Main flags", *(line for setting in main for line in _help_lines(setting))] if main else []
    for section in (catalog.sections[name] for name in section_names):
        if others := [setting for setting in section.settings if setting not in main]:
            lines += ["", f"{section.name}: {summary(section)}", *(line for own in others for line in _help_lines(own))]
    return "\n".join(lines)


def _help_lines(setting: Setting) -> list[str]:
    lines = [f"  {_usage(setting)}  [{setting.key}, default {_default(setting)}]"]
    lines += textwrap.wrap(explanation(setting), 100, initial_indent=6 * " ", subsequent_indent=6 * " ")
    for field in setting.fields:
        text = f"{setting.key}.NAME.{field.name}: {field.help}"
        lines += textwrap.wrap(text, 100, initial_indent=8 * " ", subsequent_indent=10 * " ")
    return lines


def reference_page(catalog: Catalog) -> str:
    lines = [_PAGE_HEAD]
    for section in catalog.sections.values():
        lines += [
            f"## {section.name}",
            "",
            summary(section) + (f" Needs `--plugin {section.plugin}`." if section.plugin else ""),
            "",
            "| Key | Flag | Default | Meaning |",
            "|---|---|---|---|",
        ]
        for setting in section.settings:
            meaning = explanation(setting) + (" *Fixed.*" if setting.fixed else "")
            cells = [f"`{setting.name}`", f"`{_usage(setting)}`", f"`{_default(setting)}`", meaning]
            nested = [
                [f"`{setting.name}.NAME.{own.name}`", "", f"`{_default(own)}`", own.help] for own in setting.fields
            ]
            lines += ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (cells, *nested)]
        lines.append("")
    return "\n".join(lines)


def summary(section: Section) -> str:
    text = inspect.getdoc(section.settings_class) or ""
    # A dataclass without a docstring is given its signature as one.
    return f"Settings of {section.owner}." if text.startswith(f"{section.settings_class.__name__}(") else text


def _usage(setting: Setting) -> str:
    if setting.is_switch:
        return setting.flag
    if setting.is_open:
        return f"{setting.flag} [TEXT...]"
    value = {int: "N", float: "X"}.get(setting.scalar, "TEXT" if setting.kind in ("plain", "reward") else "PATH")
    if setting.fields:
        value = setting.fields[0].name.upper()
    if setting.choices:
        value = "{" + ",".join(setting.choices) + "}"
    if setting.container is not None:
        value = f"{value}..." if setting.container is tuple else f"(NAME {value})..."
    return f"{setting.flag} {value}"


def _default(setting: Setting) -> str:
    if setting.default in (None, (), {}):
        return "unset"
    return str(setting.default).lower() if setting.is_switch else str(setting.default)


def explanation(setting: Setting, for_a_flag: bool = True) -> str:
    parts = [setting.help]
    if setting.is_switch and setting.default and for_a_flag:
        parts.append("The flag turns this off.")
    if setting.only_if:
        parts.append(f"Only when {setting.only_if[0]}.")
    return " ".join(parts).strip()
