"""The reward `f1`: the overlap of words, as in question answering."""

import re
import string
import unicodedata
from collections import Counter
from typing import Any

from miles_bundled_graders.answers import after_thinking, stated_answers
from miles_bundled_graders.labels import entries, label_text
from miles_bundled_graders.notation import tidy, without_commands
from miles_bundled_graders.quantities import NUMBER, NUMBER_WORDS, number_at, quantity
from miles_core import Episode, Prompt

_ARTICLES = ("a", "an", "the")
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])
_ALTERNATIVE = re.compile(r"\b(?:or|alternatively)\b|或")
_ITEM_SEPARATOR = re.compile(r"[,;/|\n](?![0-9])|\band\b")
_WORDS_OF_AN_ITEM = 3


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


def _without_punctuation(token: str) -> str:
    """The signs of `C++`, `C#` and `A-` are what tells them apart."""
    if signed := re.fullmatch(r"\W*((?:[a-z]|ab)(?:\+\+?|#|-))[^\w+#-]*", token):
        return signed[1]
    return "".join(character for character in token if not _is_punctuation(character))


def _plain_words(text: str) -> list[object]:
    tokens = without_commands(text).casefold().split()
    words = map(_without_punctuation, tokens)
    return [NUMBER_WORDS.get(word, word) for word in words if word]


def _words(text: str) -> list[object]:
    """A number is one word, its value, or 1.5 would match 15."""
    words, end = list[object](), 0
    for match in NUMBER.finditer(text):
        around = text[max(0, match.start() - 6) : match.start()], text[match.end() : match.end() + 2]
        is_in_a_word = re.search(r"\w[-.:]?$|sqrt ?\{$", around[0]) or re.match(r"[-.:']?\w", around[1])
        if not is_in_a_word and (number := number_at(match)) is not None:
            words += [*_plain_words(text[end : match.start()]), number]
            end = match.end()
    words += _plain_words(text[end:])
    return [word for word in words if word not in _ARTICLES] or words


def _offers_several(answer: str, label: str) -> bool:
    """Two items may be one answer, as in `Paris, France`, unless they are numbers."""
    if _ALTERNATIVE.search(re.sub(r"\bO[rR] ", "or ", answer)) and not _ALTERNATIVE.search(label.casefold()):
        return True
    given, wanted = _words(answer), _words(label)
    if len(set(given)) > len(wanted) and not any(isinstance(word, str) and word != "and" for word in given):
        return True
    items = [words for item in _ITEM_SEPARATOR.split(answer) if (words := _words(item))]
    is_list = all(len(words) <= _WORDS_OF_AN_ITEM for words in items)
    return is_list and len(items) > max(2, len(wanted))


def word_f1(answer: str, label: str) -> float:
    answer, label = tidy(answer), tidy(label)
    ours, theirs = quantity(label), quantity(answer)
    # A number has no partly right value. Words beside it, as in `5 Main Street`, count by their overlap.
    if ours and theirs and not any(each.unit and not each.unit.dimension for each in (ours, theirs)):
        return float(ours.equals(theirs))
    given, wanted = _words(answer), _words(label)
    if given in _ALL_OR_NOTHING or wanted in _ALL_OR_NOTHING or _offers_several(answer, label):
        return float(given == wanted)
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0


def _accepted_answers(label: Any) -> list[str]:
    """A label may list several, also as SQuAD's `{"text": [...]}`."""
    if isinstance(label, dict):
        label = label.get("text", label.get("target", label))
    texts = [label_text(each) for each in entries(label)]
    if not any(_words(tidy(text)) for text in texts):
        raise ValueError(f"the label {label!r:.80} has no words.")
    return texts


class WordOverlap:
    def check_prompt(self, prompt: Prompt) -> None:
        _accepted_answers(prompt.label)

    def __call__(self, episode: Episode) -> float:
        text, labels = after_thinking(episode), _accepted_answers(episode.label)
        return min(max(word_f1(answer, label) for label in labels) for answer in stated_answers(text) or [text])
