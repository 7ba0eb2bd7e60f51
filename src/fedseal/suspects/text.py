"""Text that a suspect wrote: from a `.jsonl` file, or from a function."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedseal.errors import CannotCheck, first_line, nearest
from fedseal.storage import read_bytes

MAX_FILE_BYTES = 64 << 20
_FIELDS = ("prompt", "messages", "text", "temperature", "chat", "logprobs", "system", "reasoning")
_FURTHER_FIELDS = {"system": str, "reasoning": str, "max_tokens": int, "prompt_tokens": int}
"""With a value of another type they mean something else, as a request's `reasoning` does."""
Messages = list[dict[str, str]]
Alternatives = dict[str, float]


@dataclass(frozen=True)
class Completion:
    """A prompt, and what the suspect wrote after it."""

    prompt: str | Messages
    text: str
    temperature: float | None = None
    chat: bool | None = None
    """Whether the prompt went through a chat template. None if that is unknown."""
    logprobs: tuple[tuple[str, Alternatives], ...] = ()
    """Each token that was written, with the log-probabilities given at its place."""
    system: str | None = None
    """The system message that was sent before the prompt."""
    reasoning: str | None = None
    """What a reasoning model wrote before its text."""
    max_tokens: int | None = None
    """How many tokens were asked for."""
    prompt_tokens: int | None = None
    """How many tokens the server says that it read. It may have added a prompt of its own."""

    def to_fields(self) -> dict[str, Any]:
        content = [
            {"token": token, "top_logprobs": alternatives} for token, alternatives in self.logprobs
        ]
        fields = vars(self) | {"logprobs": content or None}
        return {name: value for name, value in fields.items() if value is not None}


Writer = Callable[[str | Completion], Completion]
"""It is given a new prompt, or an earlier exchange that it is to repeat."""


def chat_of(prompt: str | Messages, system: str | None) -> Messages:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def completion_of(fields: Any) -> Completion:
    """Raises ValueError with a clause that says what is wrong."""
    if not isinstance(fields, Mapping):
        raise ValueError("is no JSON object")
    prompt, text = fields.get("prompt", fields.get("messages")), fields.get("text")
    for name, value in (("prompt", prompt), ("text", text)):
        if value is None:
            others = [str(key) for key in fields if key not in _FIELDS]
            hint = nearest(name, others).replace("Did you mean", "Is that")
            raise ValueError(f"has no '{name}'. {hint}".rstrip(". "))
    is_chat = isinstance(prompt, list) and prompt and all(map(_is_message, prompt))
    if not (isinstance(prompt, str) or is_chat) or not isinstance(text, str):
        raise ValueError("has a prompt or a text that is no string")
    temperature = fields.get("temperature")
    if temperature is not None and not (
        type(temperature) in (int, float) and 0 <= temperature < 100
    ):
        raise ValueError("has a temperature that is no number from 0 up")
    chat = True if is_chat else fields.get("chat")
    if not isinstance(chat, bool | None):
        raise ValueError("has a 'chat' that is neither true nor false")
    try:
        logprobs = _logprobs(fields.get("logprobs"))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise ValueError("has log-probabilities in none of OpenAI's forms") from None
    further = {n: fields[n] for n, kind in _FURTHER_FIELDS.items() if type(fields.get(n)) is kind}
    return Completion(prompt, text, temperature, chat, logprobs, **further)


def _is_message(message: Any) -> bool:
    parts = ("role", "content")
    return isinstance(message, dict) and all(isinstance(message.get(p), str) for p in parts)


def _logprobs(given: Any) -> tuple[tuple[str, Alternatives], ...]:
    """Chat replies have an object for each token, and plain completions parallel lists."""
    if isinstance(given, Mapping) and given.get("tokens"):
        absent = [None] * len(given["tokens"])
        columns = (given.get(name) or absent for name in ("token_logprobs", "top_logprobs"))
        given = [
            {"token": token, "logprob": own, "top_logprobs": top}
            for token, own, top in zip(given["tokens"], *columns, strict=True)
        ]
    found = []
    for place in (given.get("content") if isinstance(given, Mapping) else given) or ():
        top = place.get("top_logprobs") or {}
        pairs = (
            top.items() if isinstance(top, Mapping) else ((t["token"], t["logprob"]) for t in top)
        )
        known = [*pairs, (place["token"], place.get("logprob"))]
        # Some servers write -9999 for a value that they did not compute.
        alternatives = {
            str(t): float(v) for t, v in known if v is not None and -1000 < v < math.inf
        }
        found.append((str(place["token"]), alternatives))
    return tuple(found)


def read_lines(
    path: Path, may_be_cut_short: bool = False
) -> Iterator[tuple[str, dict[str, Any], Completion]]:
    """Each line's place, fields and completion. A killed writer may have left half a last line."""
    try:
        lines = read_bytes(path, "file of text", MAX_FILE_BYTES).decode("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise CannotCheck(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"Line {number} of {path}"
        try:
            fields = json.loads(line)
            completion = completion_of(fields)
        except (json.JSONDecodeError, RecursionError):
            if may_be_cut_short and number == len(lines):
                return
            raise CannotCheck(f"{place} is not one whole JSON object.") from None
        except ValueError as error:
            raise CannotCheck(_sentence(f"{place} {error}")) from None
        yield place, fields, completion


def _sentence(text: str) -> str:
    return text if text.endswith("?") else f"{text}."


class TextFunction:
    """Calls the user's function with one prompt. It returns a string, or a line's fields."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, query: str | Completion) -> Completion:
        prompt = query if isinstance(query, str) else query.prompt
        try:
            reply = self._function(prompt)
        except Exception as error:  # the user's code may raise anything
            raise CannotCheck(f"The suspect failed on a prompt ({first_line(error)}).") from error
        reply = reply[0] if isinstance(reply, list) and len(reply) == 1 else reply
        fields = dict(reply) if isinstance(reply, Mapping) else {"text": reply}
        fields.setdefault("text", fields.get("generated_text"))  # a Hugging Face pipeline's
        try:
            return completion_of(fields | {"prompt": prompt})
        except ValueError as error:
            raise CannotCheck(_sentence(f"The suspect's reply {error}")) from None
