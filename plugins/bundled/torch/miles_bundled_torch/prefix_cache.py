"""Keys and values of conversations that are between two turns."""

from torch import Tensor

from miles_bundled_torch.decoders import Tokens


class PrefixCache:
    """An entry serves only its own conversation, so one episode never changes the rounding of another."""

    def __init__(self, max_tokens: float, max_entries: int) -> None:
        self._max_tokens, self._max_entries = max_tokens, max_entries
        self._entries: dict[int, tuple[Tokens, Tensor]] = {}
        self._tokens = 0

    def keep(self, conversation: int, tokens: Tokens, states: Tensor) -> None:
        self._remove(conversation)
        self._entries[conversation] = tokens, states
        self._tokens += len(tokens)
        while self._tokens > self._max_tokens or len(self._entries) > self._max_entries:
            self._remove(next(iter(self._entries)))

    def take(self, conversation: int, prompt: Tokens) -> Tensor | None:
        """Return the states of the conversation so far, if the prompt goes on from there."""
        tokens, states = self._remove(conversation)
        return states if len(tokens) < len(prompt) and prompt[: len(tokens)] == tokens else None

    def clear(self) -> None:
        self._entries, self._tokens = {}, 0

    def _remove(self, conversation: int) -> tuple[Tokens, Tensor | None]:
        tokens, states = self._entries.pop(conversation, ((), None))
        self._tokens -= len(tokens)
        return tokens, states
