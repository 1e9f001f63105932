"""The names, flags and keys that the user docs show. Run it to write them to surface.json, as part of a release."""

import ast
import json
import re
import sys
from pathlib import Path

PINNED = Path(__file__).with_name("surface.json")


def _signature(function):
    """List the parameters, with `*` before those that are passed by name and `=` after those that may be left out."""
    arguments = function.args
    positional = [own.arg for own in (*arguments.posonlyargs, *arguments.args)]
    optional = positional[len(positional) - len(arguments.defaults) :]
    named = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return [name + "=" * (name in optional) for name in positional] + [f"*{a.arg}{'=' * bool(d)}" for a, d in named]


def _is_property(method):
    return any(ast.unparse(own).endswith("property") for own in method.decorator_list)


def _definitions(page):
    for block in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S):
        for node in ast.parse(block).body:
            if not isinstance(node, ast.ClassDef):
                yield node.name, _signature(node)
                continue
            fields = [own for own in node.body if isinstance(own, ast.AnnAssign)]
            is_data = "dataclass" in " ".join(map(ast.unparse, node.decorator_list)) and node.name != "Config"
            yield node.name, [own.target.id + "=" * bool(own.value) for own in fields] if is_data else []
            yield from ((f"{node.name}.{own.target.id}", []) for own in fields if not is_data)
            methods = [own for own in node.body if isinstance(own, ast.FunctionDef | ast.AsyncFunctionDef)]
            yield from ((f"{node.name}.{own.name}", [] if _is_property(own) else _signature(own)) for own in methods)


def surface(docs):
    """Map each name in the reference pages to its parameters or fields. Tests keep those pages true to the code."""
    api, hooks, settings = ((docs / f"{name}.md").read_text() for name in ("api", "hooks", "settings"))
    found = dict(_definitions(api + hooks))
    found |= {f"hook {call}": [] for call in re.findall(r"^## `(.*)`$", hooks, re.M)}
    for slot, providers in re.findall(r"^### Slot `(\w+)`\n\nChosen by `.*?`\. .*?: (.*)", hooks, re.M):
        found |= {f"{slot} {name}": [] for name in re.findall(r"`(\w+)`", providers)}
    for section, table in re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", settings, re.M | re.S):
        found |= {
            f"{section}.{key} {flag}": [] for key, flag in re.findall(r"^\| `(\w+)` \| `(--[\w*-]+)", table, re.M)
        }
    return found


def breaks(then, now):
    """Say whether a call that was written for the first list of parameters could fail on the second."""
    places = [own.rstrip("=") for own in then if not own.startswith("*")]
    is_moved = [own.rstrip("=") for own in now[: len(places)]] != places
    is_lost = any(own not in now and f"{own}=" not in now for own in then)
    return is_moved or is_lost or any(own not in then and not own.endswith("=") for own in now)


if __name__ == "__main__":
    found = surface(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[2] / "docs")
    PINNED.write_text(
        "{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(found.items())) + "\n}\n"
    )
