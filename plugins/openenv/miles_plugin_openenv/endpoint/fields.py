"""Reading the fields of a request, with errors that name the one at fault."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from miles_bundled_chat import Content, joined
from miles_bundled_vision import ImageError, embedded_image

from miles_plugin_openenv.endpoint.api import Json

T = TypeVar("T")
_KINDS: dict[type, str] = {str: "a text", list: "a list", dict: "an object", bool: "true or false"}
_IMAGE_PARTS = ("image_url", "input_image", "image")
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def required(owner: Json, name: str, kind: type[T]) -> T:
    if (value := owner.get(name)) is None:
        raise ValueError(f"{name} is missing")
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be {_KINDS[kind]}, not {value!r:.80}")
    return value


def optional(owner: Json, name: str, default: T) -> T:
    """Return the field, which must be of the default's type. Clients write null for one that they leave out."""
    return default if owner.get(name) is None else required(owner, name, type(default))


def objects(owner: Json, name: str) -> list[Json]:
    found = optional(owner, name, list[Any]())
    for place, value in enumerate(found):
        if not isinstance(value, dict):
            raise ValueError(f"{name}[{place}] must be an object, not {value!r:.80}")
    return found


@contextmanager
def inside(name: str, place: int) -> Iterator[None]:
    """Make an error say which element of a list it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}[{place}]: {error}") from None


def text_in(owner: Json, name: str) -> str:
    """Return a field that is a text or a list of text parts."""
    if not isinstance(owner.get(name), list):
        return optional(owner, name, "")
    return "\n".join(map(text_of_part, objects(owner, name)))


def text_of_part(part: Json) -> str:
    if part.get("type") not in _TEXT_PARTS:
        raise ValueError(f"content of type {part.get('type')!r:.80} is not supported in this place")
    return required(part, "text", str)


def content_in(owner: Json, name: str) -> Content:
    """Return a field that is a text or a list of text and image parts."""
    return content_of_parts(objects(owner, name)) if isinstance(owner.get(name), list) else optional(owner, name, "")


def content_of_parts(parts: list[Json]) -> Content:
    """Only an image's bytes are passed on, so that a request can name no file, URL or blob of the run."""
    try:
        return joined(
            (
                [{"type": "image", "image": embedded_image(own)}]
                if own.get("type") in _IMAGE_PARTS
                else text_of_part(own)
                for own in parts
            ),
            "\n",
        )
    except ImageError as error:
        raise ValueError(f"an image {error}") from None


def role_in(message: Json, *roles: str) -> str:
    if (role := required(message, "role", str)) not in roles:
        raise ValueError(f"role must be one of {', '.join(roles)}, not {role!r:.80}")
    return role


def limit_in(body: Json, *names: str) -> int | None:
    """Return the first of these caps on a reply's tokens that is given."""
    for name in names:
        if (limit := body.get(name)) is not None:
            if type(limit) is not int or limit < 1:
                raise ValueError(f"{name} must be a whole number from 1, not {limit!r:.80}")
            return limit
    return None


def stops_in(body: Json, name: str) -> list[str]:
    stops = [body[name]] if isinstance(body.get(name), str) else optional(body, name, list[Any]())
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"{name} must hold texts that are not empty")
    return stops


def refuse_features(body: Json, instead: Mapping[str, str]) -> None:
    """Refuse each of these fields, which only the API's vendor can serve, and say what to do instead."""
    for name, advice in instead.items():
        if body.get(name):
            raise ValueError(f"{name} is not supported; {advice}")


def refuse_other_sampling(body: Json, harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuse each of these fields unless it has a value that asks for nothing. A dot leads into an object."""
    for path, values in harmless.items():
        *parents, name = path.split(".")
        owner = body
        for parent in parents:
            owner = optional(owner, parent, Json())
        if owner.get(name) not in (None, *values):
            raise ValueError(f"{path}={owner[name]!r:.80} is not supported, as replies are sampled to be trained on")
