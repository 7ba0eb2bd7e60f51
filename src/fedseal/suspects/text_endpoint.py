"""A language model behind an OpenAI-compatible API, as llama.cpp, Ollama and vLLM offer it."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urljoin

from fedseal.errors import CannotCheck
from fedseal.suspects.connection import Connection, Refused
from fedseal.suspects.text import Completion, completion_of
from fedseal.suspects.text_settings import TextSettings

_TOKENS_IF_UNRECORDED = 16
"""What was asked for where a saved reply does not say."""
_BAD_REQUEST = (400, 422)
_OPEN_INFERENCE = re.compile(r"/v2/(.+/)?models/[^/]+(/versions/[^/]+)?(/infer)?$")


def is_text_server(connection: Connection) -> bool:
    """An Open Inference URL ends in its model's name, and an OpenAI-compatible one does not."""
    return not _OPEN_INFERENCE.search(connection.path)


@dataclass(frozen=True)
class PromptForm:
    """How the unmarked model is prompted."""

    is_chat: bool
    system: str | None
    """It is sent with each chat, because most servers add their own only where there is none."""
    max_tokens: int


class TextEndpoint:
    """Asks for greedy text with log-probabilities, and does without what the server refuses."""

    def __init__(self, connection: Connection, form: PromptForm, model: str | None = None) -> None:
        """The form decides between the two routes, unless the URL itself ends in one."""
        self._connection, self._form, self._model, path = connection, form, model, connection.path
        names_route = path.endswith("/completions")
        self._chat = path.endswith("/chat/completions") if names_route else form.is_chat
        self._root = re.sub("(/chat)?/completions$", "", path) or "/v1"
        self._route = self._root + ("/chat/completions" if self._chat else "/completions")
        self._settings = TextSettings(self._chat)
        self._has_replied = False

    @cached_property
    def model(self) -> str:
        """The name under which the server offers the suspect."""
        return self._model or self._only_model()

    @property
    def address(self) -> str:
        """Where prompts go, however the URL was spelt, and without credentials."""
        return urljoin(self._connection.name, self._route)

    def __call__(self, query: str | Completion) -> Completion:
        if isinstance(query, str):
            query = Completion(
                query, "", system=self._form.system, max_tokens=self._form.max_tokens
            )
        max_tokens = query.max_tokens or _TOKENS_IF_UNRECORDED
        reply = self._reply(str(query.prompt), query.system, max_tokens)
        asked = {
            "prompt": query.prompt,
            "system": query.system if self._settings.sends_system else None,
            "temperature": self._settings.temperature,
            "chat": self._chat,
            "max_tokens": max_tokens,
        }
        try:
            return completion_of(asked | self._fields_of(reply))
        except ValueError as error:
            raise CannotCheck(f"The reply of {self._connection.name} {error}.") from None
        except (LookupError, TypeError, AttributeError):
            raise CannotCheck(f"The reply of {self._connection.name} is no completion.") from None

    def _fields_of(self, reply: Any) -> dict[str, Any]:
        choice = reply["choices"][0]
        message = choice["message"] if self._chat else {"content": choice["text"]}
        reasoning = message.get("reasoning") or message.get("reasoning_content") or None
        return {
            "text": (message.get("content") or "") if reasoning else message["content"],
            "reasoning": reasoning,
            "logprobs": choice.get("logprobs"),
            # Servers that do not count give 0.
            "prompt_tokens": (reply.get("usage") or {}).get("prompt_tokens") or None,
        }

    def _reply(self, prompt: str, system: str | None, max_tokens: int) -> Any:
        while True:
            body = {"model": self.model} | self._settings.request(prompt, system, max_tokens)
            try:
                reply = self._connection.request("POST", self._route, body)
            except Refused as refusal:
                # Once the settings have been accepted, a refusal has another cause.
                if refusal.status not in _BAD_REQUEST or self._has_replied:
                    raise
                if not self._settings.concede(refusal.said):
                    raise
            else:
                self._has_replied = True
                return reply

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
