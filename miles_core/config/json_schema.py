"""The JSON Schema of a config file, written from the declarations."""

import json
from collections.abc import Iterable
from typing import Any

from miles_core.config.catalog import Section
from miles_core.config.reference import explanation, summary
from miles_core.config.settings import Setting

Schema = dict[str, Any]
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_INTERPOLATION = {"type": "string", "pattern": r"\$\{"}
# YAML 1.1 reads 1e-6 as text, which a setting takes as its number.
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?[0-9.]+[eE][-+]?[0-9]+$"}
_NAMES = {"type": ["array", "string", "null"], "items": {"type": "string"}}


def json_schema(sections: Iterable[Section]) -> Schema:
    """It checks names, types and ranges. Only a run can tell whether the settings go together."""
    properties: Schema = {
        "plugins": _NAMES | {"description": "The plugins to load: installed ones, modules or .py files."},
        "plugin_versions": {"type": "object", "description": "A run writes this into its own config."},
    }
    for section in sections:
        keys = {setting.name: _of_setting(setting) for setting in section.settings}
        needs = f" Needs the plugin {section.plugin}." if section.plugin else ""
        properties[section.name] = _closed(keys) | {"description": summary(section) + needs}
    # Editors need not offer the dotted form of a key, which is rare in a file.
    dotted = {rf"^({'|'.join(properties)})\.": True}
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A Miles Core config"}
    return head | _closed(properties) | {"patternProperties": dotted}


def _closed(properties: Schema) -> Schema:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _of_setting(setting: Setting) -> Schema:
    one = _of_entry(setting) if setting.fields else _of_scalar(setting)
    forms = [one]
    if setting.container is tuple:
        forms.append({"type": "array", "items": one})
    elif setting.container is not None:
        # A map may also be given as the words of its flag.
        words = {"type": ["array", "string"] if setting.pairs or setting.kind == "reward" else "array"}
        forms = [{"type": "object", "additionalProperties": {"anyOf": [one, {"type": "null"}]}}, words]
    flag = f" Flag: {setting.flag}." if setting.section else ""
    default = json.loads(json.dumps(setting.taken_apart(setting.default)))
    return {
        "description": explanation(setting, for_a_flag=False) + flag,
        "default": default,
        "anyOf": [*forms, {"type": "null"}, _INTERPOLATION],
    }


def _of_entry(setting: Setting) -> Schema:
    fields = {own.name: _of_setting(own) for own in setting.fields}
    return {"anyOf": [_closed(fields), fields[setting.fields[0].name]]}


def _of_scalar(setting: Setting) -> Schema:
    if setting.scalar is object:
        return {}
    limits = {"minimum": setting.minimum, "exclusiveMinimum": setting.above, "maximum": setting.maximum}
    own: Schema = {"type": _TYPES[setting.scalar]} | {name: at for name, at in limits.items() if at is not None}
    if setting.choices:
        own["enum"] = list(setting.choices)
    return {"anyOf": [own, _NUMBER_AS_TEXT, _INTERPOLATION]} if setting.scalar in (int, float) else own
