import re

from miles_core import Episode


def first_named(episode: Episode) -> float:
    """The first colour that the reply names counts, so neither brevity nor a list of colours gains anything."""
    named = re.search(r"\b(red|green|blue|yellow)\b", episode.answer.lower())
    return float(named is not None and named[0] == episode.label)
