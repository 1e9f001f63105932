"""A reward for testing a set-up."""

import hashlib

from miles_core import Episode


def deterministic_random(episode: Episode) -> float:
    """Give 0 or 1, from a hash of the tokens and the response."""
    content = repr((episode.prompt.token_ids + episode.response_ids, episode.response))
    return float(hashlib.sha256(content.encode()).digest()[0] % 2)
