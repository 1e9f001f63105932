"""MkDocs' hooks. They make the README the first page, and give each linked file of the repository a page."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files, InclusionLevel
from pymdownx.slugs import slugify

ROOT = Path(__file__).parent.parent.resolve()
DOCS = ROOT / "docs"
# A fenced block matches as a whole, so that what looks like a link in it is passed over.
_LINK = re.compile(r"^```.*?^```|\]\((?!\w+:|#)(?P<path>[^)#\s]+)", re.MULTILINE | re.DOTALL)
_PICTURES = (".png", ".jpg", ".svg")
_sources: dict[str, Path] = {}


def _address(path: Path) -> str:
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS) and path.suffix != ".py":
        return path.relative_to(DOCS).as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix()}" + ("" if path.suffix in (".md", *_PICTURES) else ".md")


def _target(page: Path, link: str) -> Path:
    if not (path := (page.parent / link).resolve()).exists():
        raise PluginError(f"{page.relative_to(ROOT)} links to {link}, which does not exist.")
    return path / "README.md" if (path / "README.md").is_file() else path


def _content(path: Path) -> str | bytes:
    if path.suffix in (".md", *_PICTURES):
        return path.read_bytes()
    files = (own.relative_to(path) for own in sorted(path.rglob("*")) if own.is_file() and own.suffix != ".pyc")
    text = "".join(f"{own}\n" for own in files) if path.is_dir() else path.read_text("utf-8")
    # Source would crowd the manual out of the search's results.
    unsearched = "---\nsearch: {exclude: true}\n---\n"
    return f"{unsearched}# {path.relative_to(ROOT).as_posix()}\n\n````{path.suffix[1:]}\n{text}````\n"


def on_config(config: Any) -> None:
    # As GitHub names headings, so that one link serves both.
    config.mdx_configs["toc"]["slugify"] = slugify(case="lower")


def on_files(files: Files, config: Any) -> None:
    _sources.clear()
    waiting = [ROOT / "README.md", *DOCS.glob("*.md")]
    while waiting:
        if (address := _address(path := waiting.pop())) in _sources:
            continue
        _sources[address] = path
        if files.get_file_from_path(address) is None:
            files.append(File.generated(config, address, content=_content(path), inclusion=InclusionLevel.UNDEFINED))
        if path.suffix == ".md":
            waiting += [_target(path, own["path"]) for own in _LINK.finditer(path.read_text("utf-8")) if own["path"]]


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    source, folder = _sources[page.file.src_uri], posixpath.dirname(page.file.src_uri) or "."

    def within_the_site(link: re.Match[str]) -> str:
        return f"]({posixpath.relpath(_address(_target(source, link['path'])), folder)}" if link["path"] else link[0]

    return _LINK.sub(within_the_site, markdown) if source.suffix == ".md" else markdown
