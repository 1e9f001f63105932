"""The reward `gpqa`: the letter chosen in a multiple-choice question."""

import re
from string import ascii_uppercase
from typing import Any

from miles_bundled_data import from_text

from miles_bundled_graders.answers import after_thinking, stated_answers
from miles_bundled_graders.hedging import Offer, is_only_an_alternative, standing
from miles_bundled_graders.labels import entries, label_text
from miles_bundled_graders.notation import tidy, without_commands
from miles_bundled_graders.quantities import quantity
from miles_core import Episode, Prompt

_LETTERS_WITHOUT_CHOICES = "ABCDEFGHIJ"
_DRESSING = re.compile(r"[*_`$\"\u201c\u201d]|\\[()\[\]]")
# In "A catalyst", "I think" and "a cat", a letter is a word. In "C-14" and "B's", it is part of one.
_LETTER = (
    r"[(\[]?(?P<letter>(?![AI] (?!(?:because|since|as|is|or|and)\b)[a-z])[A-Z](?![\w'\u2019]|[-.]\w)"
    r"|[a-z](?=[)\]]|\.?[ \t]*$| or ))[)\]]?"
)
_ANY_LETTER = re.compile(r"(?<![\w'\u2019])" + _LETTER, re.MULTILINE)
_LIST_SEPARATOR = re.compile(r"[\s,;/&|+]*(?:and )?")
_DECLARED = re.compile(
    r"(?i:\b(?:answer|(?:correct|best|right|final|my) (?:option|choice))"
    r"(?: is| would be| should be| must be|(?= ?[:=]))|<answer>|\\boxed|答案[是为\uff1a:]"
    r"|\bI(?:'d|'ll| would| will)? (?:choose|pick|select|go with))"
    r"(?:,? (?:therefore|thus|hence|clearly|indeed|definitely|(?:most )?likely),?)?"
    r"[\s:=\uff1a]*(?i:(?:option|choice|letter)\s+)?" + _LETTER,
    re.MULTILINE,
)
_CALLED_CORRECT = re.compile(r"(?<!\w)" + _LETTER + r" is (?:the )?(?:correct|right|best)\b")
_OPENS_A_LINE = re.compile(r"^[ \t]*(?i:option )?[(\[]?([A-Z]|[a-z](?=[)\]]|\.?$))(?:[)\]:]|\.(?!\w)|[ \t]*$)", re.M)


def _plain(text: Any) -> str:
    return " ".join(str(text).casefold().split()).rstrip(".")


def _choices(metadata: dict[str, Any]) -> dict[str, str]:
    """Return their texts by letter, if the row lists them."""
    listed = next((value for key, value in metadata.items() if key.casefold() in ("choices", "options")), None)
    if isinstance(listed, str):
        try:
            listed = from_text(listed) if listed.strip() else None
        except ValueError as error:
            raise ValueError(f"the column of choices {error}.") from None
    if isinstance(listed, dict) and isinstance(listed.get("text"), list):
        listed = listed["text"]
    if isinstance(listed, dict) and all(len(key) == 1 and key.upper() in ascii_uppercase for key in listed):
        return {key.upper(): str(text) for key, text in listed.items()}
    if not isinstance(listed, list | None):
        raise ValueError(f"the choices {listed!r:.80} are neither a list nor an object with letters as keys.")
    return dict(zip(ascii_uppercase, map(str, listed or ()), strict=False))


def _right_letter(label: Any, metadata: dict[str, Any], choices: dict[str, str]) -> str:
    """Find the right choice from a letter, an index from 0, or the text of a choice."""
    label = metadata.get("correct_letter") or label
    text, letters = label_text(label), list(choices or _LETTERS_WITHOUT_CHOICES)
    is_index = isinstance(entries(label)[0], int)
    if (letter := without_commands(text).strip("().").upper()) in letters:
        return letter
    meant = {letter for letter, choice in choices.items() if _plain(choice) == _plain(text) and not is_index}
    if text.isascii() and text.isdigit() and choices and int(text) < len(letters):
        meant.add(letters[int(text)])
    if len(meant) > 1:
        raise ValueError(f"the label {text!r:.80} could mean {' or '.join(sorted(meant))}. Give the letter.")
    if not meant:
        raise ValueError(
            f"the label {text!r:.80} is no letter from {letters[0]} to {letters[-1]}, "
            "nor the index or the text of an entry in a column `choices`."
        )
    return meant.pop()


def _quoted(answer: str, choices: dict[str, str]) -> str | None:
    """Return the letter of the one choice that an answer repeats, or whose number it spells in another way."""
    said, number = _plain(without_commands(answer)), quantity(tidy(answer))
    quoted = [
        letter for letter, choice in choices.items() if said == _plain(without_commands(choice)) and len(said) > 1
    ] or [
        letter
        for letter, choice in choices.items()
        if number and (value := quantity(tidy(choice))) and value.equals(number)
    ]
    return quoted[0] if len(quoted) == 1 else None


def _has_a_rival(text: str, offer: Offer, choices: dict[str, str]) -> bool:
    """Say whether another letter is named with it, as in `A or B` and `A, B`, and not in `A, and B is wrong`."""
    line = _plain(text[offer.end :].partition("\n")[0]).lstrip(".:) ")
    # The letter may come with another choice's text, as in `B or gold`.
    named = line.removeprefix(choices[offer.text]).lstrip(", ").removeprefix("or ")
    if len(named) > 1 and line != choices[offer.text] and named != choices[offer.text] and named in choices.values():
        return True
    others = [match for match in _ANY_LETTER.finditer(text) if match["letter"].upper() in choices]
    others = [match for match in others if match["letter"].upper() != offer.text and match[0] != "I"]
    for earlier in [match for match in others if match.end() <= offer.start][-1:]:
        between = text[earlier.end() : offer.start]
        if _LIST_SEPARATOR.fullmatch(between) or re.fullmatch(r"[ ,(]*or (?:\\boxed:)?", between):
            return True
    for later in [match for match in others if match.start() >= offer.end][:1]:
        between = text[offer.end : later.start()].casefold().replace(choices[offer.text], "", 1)
        rest = text[later.end() :]
        own = re.escape(choices[later["letter"].upper()])
        praise = re.match(r" (?:is|are) (also |both )?(?:correct|right)\b", rest)
        if praise and (praise[1] or between == " and "):
            return True
        if "\n" not in between and own and re.match(rf"(?i) {own}\.?[ \t]*(?:\n|$|,)", rest):
            # It is only named with its text, as in `B) neon, C) gold`.
            rest = ""
        if re.match(r" (?!or |and )[a-z]", rest) or ("\n" in between and re.match(r"[.:]? ", rest)):
            # The other letter opens a remark on its choice.
            return is_only_an_alternative(between.replace("also", ""))
        return bool(_LIST_SEPARATOR.fullmatch(between)) or is_only_an_alternative(between)
    return False


def _chosen_letter(response: str, choices: dict[str, str]) -> str | None:
    """Return None unless the response settles on one."""
    letters = {letter: _plain(choices.get(letter, "")) for letter in choices or _LETTERS_WITHOUT_CHOICES}
    answers = stated_answers(response) or [response]
    # Before the letters, as a choice may begin like one: "C. elegans".
    if last := _quoted(answers[-1], choices):
        meant = {_quoted(answer, choices) or without_commands(answer).strip("().") for answer in answers}
        return last if meant == {last} else None
    said = _plain(without_commands(" or ".join(answers)))
    text = _DRESSING.sub(
        "", without_commands(re.sub(r"\\(?:boxed|fbox)\s*\{", r"\\boxed:{", response).replace("}", "}\n"))
    )
    for pattern in (_DECLARED, _CALLED_CORRECT):
        offers = [
            Offer(match.start("letter"), match.end(), match["letter"].upper()) for match in pattern.finditer(text)
        ]
        if offers := [offer for offer in offers if offer.text in letters]:
            offered = {offer.text for offer in (standing(text, offers) if pattern is _DECLARED else offers)}
            offered.update(filter(None, (_quoted(answer, choices) for answer in answers)))
            return None if len(offered) > 1 or _has_a_rival(text, offers[-1], letters) else offers[-1].text
    offers = [Offer(match.start(1), match.end(), match[1].upper()) for match in _OPENS_A_LINE.finditer(text)]
    if len({offer.text for offer in offers if offer.text in letters}) == 1:
        offer = next(offer for offer in offers if offer.text in letters)
        return None if _has_a_rival(text, offer, letters) else offer.text
    named = {
        letter: choice
        for letter, choice in letters.items()
        if choice and re.search(rf"(?<![\w.-]){re.escape(choice)}(?!\w|[.,][0-9])", said)
    }
    # "carbon" is not named by "carbon dioxide".
    longest = max(named, key=lambda letter: len(named[letter]), default=None)
    if longest is None or re.search(rf"(?:\bor|\bnot|n't) {(name := re.escape(named[longest]))}|{name},? or\b", said):
        return None
    return None if any(choice in said.replace(named[longest], "") for choice in named.values()) else longest


class MultipleChoice:
    def check_prompt(self, prompt: Prompt) -> None:
        _right_letter(prompt.label, prompt.metadata, _choices(prompt.metadata))

    def __call__(self, episode: Episode) -> float:
        choices = _choices(episode.prompt.metadata)
        right = _right_letter(episode.label, episode.prompt.metadata, choices)
        return float(_chosen_letter(after_thinking(episode), choices) == right)
