"""The KV cache of conversations that are between two turns."""

from miles_bundled_torch.decoders import Tokens
from miles_bundled_torch.kv_cache import Past


class PrefixCache:
    """An entry serves only its own conversation, so one episode never changes the rounding of another."""

    def __init__(self, max_bytes: float, max_entries: int) -> None:
        self._max_bytes, self._max_entries = max_bytes, max_entries
        self._entries: dict[int, tuple[Tokens, Past]] = {}
        self._bytes = 0

    def keep(self, conversation: int, tokens: Tokens, past: Past) -> None:
        self._remove(conversation)
        self._entries[conversation] = tokens, past
        self._bytes += past.nbytes
        while self._bytes > self._max_bytes or len(self._entries) > self._max_entries:
            self._remove(next(iter(self._entries)))

    def take(self, conversation: int, prompt: Tokens) -> Past | None:
        """Return the past of the conversation so far, if the prompt goes on from there."""
        tokens, past = self._remove(conversation)
        return past if len(tokens) < len(prompt) and prompt[: len(tokens)] == tokens else None

    def clear(self) -> None:
        self._entries, self._bytes = {}, 0

    def _remove(self, conversation: int) -> tuple[Tokens, Past | None]:
        tokens, past = self._entries.pop(conversation, ((), None))
        self._bytes -= past.nbytes if past else 0
        return tokens, past
