"""A language model behind an OpenAI-compatible API, as vLLM and `transformers serve` offer it."""

import re
from functools import cached_property
from typing import Any
from urllib.parse import urljoin

from fedseal.errors import CannotCheck
from fedseal.suspects.connection import Connection, Refused
from fedseal.suspects.text import Completion, completion_of

TOKENS_PER_REPLY = 16
"""Greedy text soon repeats itself, so many short replies tell more than a few long ones."""
_ALTERNATIVES = 5
_BAD_REQUEST = (400, 422)


def is_text_url(url: str) -> bool:
    """An Open Inference URL names its model, and an OpenAI-compatible one does not."""
    return "/v2/" not in url.partition("?")[0]


class TextEndpoint:
    """Asks for greedy text with log-probabilities, and does without what the server refuses."""

    def __init__(self, connection: Connection, chat: bool, model: str | None = None) -> None:
        """`chat` decides between the two routes, unless the URL itself ends in one."""
        self._connection, self._model, path = connection, model, connection.path
        self._chat = path.endswith("/chat/completions") if path.endswith("/completions") else chat
        self._root = re.sub("(/chat)?/completions$", "", path) or "/v1"
        self._route = self._root + ("/chat/completions" if self._chat else "/completions")
        chat_logprobs = {"logprobs": True, "top_logprobs": _ALTERNATIVES}
        greedy = {"temperature": 0}
        logprobs = chat_logprobs if self._chat else {"logprobs": _ALTERNATIVES}
        self._options: list[dict[str, Any]] = [greedy | logprobs, greedy, {}]

    @cached_property
    def model(self) -> str:
        """The name under which the server offers the suspect."""
        return self._model or self._only_model()

    @property
    def address(self) -> str:
        """Where prompts go, however the URL was spelt, and without credentials."""
        return urljoin(self._connection.name, self._route)

    def __call__(self, prompt: str) -> Completion:
        message = {"role": "user", "content": prompt}
        body: dict[str, Any] = {"messages": [message]} if self._chat else {"prompt": prompt}
        body |= {"model": self.model, "max_tokens": TOKENS_PER_REPLY}
        reply = self._reply(body)
        try:
            choice = reply["choices"][0]
            return completion_of(
                {
                    "prompt": prompt,
                    "text": choice["message"]["content"] if self._chat else choice["text"],
                    "temperature": self._options[0].get("temperature"),
                    "chat": self._chat,
                    "logprobs": choice.get("logprobs"),
                }
            )
        except ValueError as error:
            raise CannotCheck(f"The reply of {self._connection.name} {error}.") from None
        except (LookupError, TypeError, AttributeError):
            raise CannotCheck(f"The reply of {self._connection.name} is no completion.") from None

    def _reply(self, body: dict[str, Any]) -> Any:
        while True:
            try:
                return self._connection.request("POST", self._route, body | self._options[0])
            except Refused as refusal:
                if refusal.status not in _BAD_REQUEST or len(self._options) == 1:
                    raise
                del self._options[0]

    def _only_model(self) -> str:
        try:
            listed = self._connection.request("GET", f"{self._root}/models")
            names = sorted({str(model["id"]) for model in listed["data"]})
        except Refused as refusal:
            if refusal.status not in (404, 405, 501):
                raise
            names = []
        except (LookupError, TypeError):
            names = []
        if len(names) > 1:
            raise CannotCheck(
                f"{self._connection.name} serves {len(names)} models, such as {names[0][:80]!r}. "
                "Name the suspect with --served-model."
            )
        return names[0] if names else "default"
