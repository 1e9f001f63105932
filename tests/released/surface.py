"""What users' programs and configs may rely on. Run it to add what is new to surface.json, which never loses a line."""

import ast
import inspect
import json
import runpy
import textwrap
from importlib import import_module
from pathlib import Path

from miles_core.config.request import Given
from miles_core.config.upstream import ALWAYS_ON, PLUGIN_ALIASES
from miles_core.plugins.discovery import HOOKS, PluginSet
from miles_core.specs import hooks as hookspecs

ROOT, PINNED = Path(__file__).parents[2], Path(__file__).with_name("surface.json")
PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
shown_members = runpy.run_path(str(ROOT / "docs/generate.py"))["_shown_members"]


def calling(name, function):
    """Each parameter with its place and default, and the list of those that a caller must give."""
    parameters = list(inspect.signature(function).parameters.values())
    required = [own.name for own in parameters if own.default is own.empty and "VAR" not in own.kind.name]
    yield f"{name} requires ({', '.join(required)})"
    for place, own in enumerate(parameters):
        where = f"at {place}" if "POSITIONAL" in own.kind.name else "by name"
        yield f"{name} takes {own.name} {where}" + ("" if own.default is own.empty else f" = {own.default!r}")


def members(name, definition):
    if inspect.isfunction(definition):
        yield from calling(name, definition)
    if not inspect.isclass(definition):
        return
    if hasattr(definition, "__dataclass_fields__") and name != "miles_core.Config":
        yield from calling(name, definition)
    for base in (base for base in definition.__mro__ if base.__module__.startswith("miles_")):
        for member in shown_members(ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]):
            own = getattr(member, "name", None) or getattr(getattr(member, "target", None), "id", "_")
            if own != "_" and not own.startswith("test_"):
                yield f"{name}.{own}"
                if callable(method := getattr(definition, own, None)):
                    yield from calling(f"{name}.{own}", method)


def surface():
    lines = {f"flag {flag}" for flag in (*ALWAYS_ON, *PLUGIN_ALIASES)}
    for module in map(import_module, ["miles_core", "miles_core.testing", *(f"miles_plugin_{p}" for p in PLUGINS)]):
        for name in getattr(module, "__all__", ()):
            lines |= {full := f"{module.__name__}.{name}", *members(full, getattr(module, name))}
    for hook in HOOKS:
        lines |= {
            f"hook {hook}",
            *(f"hook {hook} {own}" for own in inspect.signature(getattr(hookspecs, hook)).parameters),
        }
    plugins = PluginSet(map(Given, PLUGINS))
    lines |= {f"provider {offer.slot} {offer.name}" for offer in plugins.candidates}
    lines |= {f"command {name}" for name in plugins.commands}
    for setting in plugins.catalog:
        lines.add(f"setting {setting.key} {setting.flag} = {setting.default!r}")
        lines |= {f"setting {setting.key} may be {choice}" for choice in setting.choices}
    return lines


def pinned():
    return set(json.loads(PINNED.read_text())) if PINNED.exists() else set()


if __name__ == "__main__":
    PINNED.write_text(json.dumps(sorted(pinned() | surface()), indent=0) + "\n")
