"""The settings that are sent with a prompt, and which of them to give up if a server refuses.

A setting that is left out takes the server's own value, which may change what the model writes.
"""

import re
from typing import Any

from fedseal.suspects.text import chat_of

_UNOFFICIAL = {"repetition_penalty": 1.0, "repeat_penalty": 1.0, "dry_multiplier": 0.0}
"""vLLM's and llama.cpp's. OpenAI's protocol has no such fields."""
_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0}
_MANY_ALTERNATIVES, _FEW_ALTERNATIVES = 20, 5
_CONCESSIONS = {
    "unofficial settings": "|".join(_UNOFFICIAL),
    "many alternatives": "logprobs",
    "penalties": "|".join(_PENALTIES),
    "log-probabilities": "logprobs",
    "max_tokens": "max_completion_tokens|max_tokens",
    "system message": "system",
    "temperature": "temperature",
}
"""What can be given up, the least useful first, with the words by which an error names it."""


class TextSettings:
    """Begins with all that helps a trace."""

    def __init__(self, is_chat: bool) -> None:
        self._is_chat, self._kept = is_chat, dict(_CONCESSIONS)
        if not is_chat:
            del self._kept["system message"]

    @property
    def sends_system(self) -> bool:
        return "system message" in self._kept

    @property
    def temperature(self) -> float | None:
        return 0 if "temperature" in self._kept else None

    def concede(self, error: str) -> bool:
        """Gives up what the error names, or else the least useful. False if nothing is left."""
        named = [name for name, words in self._kept.items() if re.search(words, error, re.I)]
        if not self._kept:
            return False
        del self._kept[(named or list(self._kept))[0]]
        return True

    def request(self, prompt: str, system: str | None, max_tokens: int) -> dict[str, Any]:
        body: dict[str, Any] = {"prompt": prompt}
        if self._is_chat:
            body = {"messages": chat_of(prompt, system if self.sends_system else None)}
        body["max_tokens" if "max_tokens" in self._kept else "max_completion_tokens"] = max_tokens
        if self.temperature is not None:
            body["temperature"] = self.temperature
        if "unofficial settings" in self._kept:
            body |= _UNOFFICIAL
        if "penalties" in self._kept:
            body |= _PENALTIES
        if "log-probabilities" in self._kept:
            count = _MANY_ALTERNATIVES if "many alternatives" in self._kept else _FEW_ALTERNATIVES
            if self._is_chat:
                body |= {"logprobs": True, "top_logprobs": count}
            else:
                body["logprobs"] = count
        return body
