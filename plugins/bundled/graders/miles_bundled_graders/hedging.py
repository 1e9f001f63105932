"""Telling a response that corrects itself from one that offers several answers."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from miles_bundled_graders.notation import without_commands

_WORKING_CHARACTERS = 200
_ALTERNATIVES = r"or|either|maybe|perhaps|possibly|alternatively|otherwise|might|may|could|also|else"
_ALTERNATIVE = re.compile(rf"\b(?:{_ALTERNATIVES})\b|或|还是")
_ONLY_AN_ALTERNATIVE = re.compile(
    rf"(?:\b(?:{_ALTERNATIVES}|and|but|it|is|be|the|answer|even|probably|option|choice)\b|或者?|还是|[^\w=+*<>^])*"
)
_CONDITION = re.compile(r"(?<=\bor),? (?:if|unless)\b[^.,;\n]*,")
_ON_A_CONDITION = re.compile(
    r"[^\w.\n]*(?:(?:or|but|and)\b[^\w.]*)?(?:if|unless)\b(?!.*\b(?:correct|actually|final)\b)[^.]*"
)
_DOUBT = re.compile(r"\bnot (?:\w+ )?(?:sure|certain)\b")
_RETRACTION = re.compile(
    r"\b(?:no|not|wait|oops|sorry|actually|rather|instead|mistake|error|wrong|incorrect|correction|corrected|mean)\b"
    r"|</think>|###\s?response|不对|错"
)
_CONCLUSION = re.compile(r"\b(?:so|thus|hence|therefore|then|final|finally|correct|gives|total)\b|所以|因此|最终")


class Offer(NamedTuple):
    """This is an answer, and where the response gives it."""

    start: int
    end: int
    text: str


def is_only_an_alternative(between: str) -> bool:
    """Say whether a text is no more than `or`, `, or maybe` and the like."""
    if len(between) > _WORKING_CHARACTERS:
        return False
    words = _CONDITION.sub("", without_commands(between).casefold())
    return bool(_ALTERNATIVE.search(words) and _ONLY_AN_ALTERNATIVE.fullmatch(words))


def _replaces(text: str, earlier: Offer, later: Offer) -> bool:
    between = _DOUBT.sub("", text[earlier.end : later.start].casefold())
    if len(between) <= _WORKING_CHARACTERS and _ON_A_CONDITION.fullmatch(between):
        return False
    # "Final answer" concludes nothing when it is said twice.
    if "final" in text[max(0, earlier.start - 30) : earlier.start].casefold():
        between = between.replace("final", "")
    last_words = " ".join(re.findall(r"[^\W\d_]+", without_commands(between[-_WORKING_CHARACTERS:]))[-5:])
    if _ALTERNATIVE.search(_CONCLUSION.split(_RETRACTION.split(last_words)[-1])[-1]):
        return False
    return len(between) > _WORKING_CHARACTERS or bool(_RETRACTION.search(between) or _CONCLUSION.search(between))


def standing(text: str, offers: Sequence[Offer]) -> Iterator[Offer]:
    """Yield the last offer, and then those before it that no correction, conclusion or further working replaces."""
    for index in reversed(range(len(offers))):
        yield offers[index]
        if index and _replaces(text, offers[index - 1], offers[index]):
            return
