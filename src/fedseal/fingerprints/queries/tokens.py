"""From completions to the tokens that a language model scores, and the prompts that are sent."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fedseal.errors import CannotCheck, first_line
from fedseal.suspects.text import Alternatives, Completion, Messages, chat_of
from fedseal.suspects.text_endpoint import PromptForm

_SYSTEM = "You are a helpful assistant."
_TOKENS_PER_REPLY = 32
"""Greedy text soon repeats itself, so many short replies tell more than a few long ones."""
_OPENINGS_OF_REASONING = {
    "<think>": "<think>\n",
    "[THINK]": "[THINK]",
    "<|channel|>": "<|channel|>analysis<|message|>",
}
"""Servers cut these off. Each is listed under a token by which its models are known."""
_COMMON_TOKENS = 20_000


@dataclass(frozen=True)
class Passage:
    """Tokens of which the suspect wrote the last `written`."""

    ids: list[int]
    written: int
    temperature: float | None
    alternatives: list[Alternatives]
    """For the first written tokens, as far as log-probabilities are known."""


def passages_of(
    completion: Completion, tokenizer: Any, chat: bool, longest: int
) -> Iterator[Passage]:
    """A long text is cut into passages that overlap by a half."""
    prompt, text = completion.prompt, completion.text
    if isinstance(prompt, str) and len(prompt) > 8 and not completion.logprobs:
        text = text.removeprefix(prompt)  # some servers repeat it
    chat = chat if completion.chat is None else completion.chat
    opening = _in_template(chat_of(prompt, completion.system), tokenizer) if chat else str(prompt)
    if completion.reasoning:
        opening, text = _with_reasoning(opening, completion, tokenizer)

    def encode(words: Any, special: bool) -> list[int]:
        return tokenizer(words, add_special_tokens=special, verbose=False)["input_ids"]

    context, whole = encode(opening, not chat), encode(f"{opening}{text}", not chat)
    # Alone, a text may get a leading space. With its prompt, a token may span the two.
    written = whole[len(context) :] if whole[: len(context)] == context else encode(text, False)
    if not context and tokenizer.bos_token_id is not None:
        context = [tokenizer.bos_token_id]
    alternatives = []
    for own, (token, known) in zip(written, completion.logprobs):
        if token not in spellings(tokenizer, own):
            break
        alternatives.append(known)
    ids, start = context + written, max(len(context), 1)
    while start < len(ids):
        end = min(max(start + longest // 2, longest), len(ids))
        listed = alternatives[start - len(context) : end - len(context)]
        yield Passage(ids[max(end - longest, 0) : end], end - start, completion.temperature, listed)
        start = end


def _with_reasoning(opening: str, completion: Completion, tokenizer: Any) -> tuple[str, str]:
    """The prompt and the text as the model saw and wrote them, before the server took them apart.

    Without the list of tokens, what lay between the reasoning and the answer is unknown, and so
    only the reasoning is read.
    """
    reasoning = (completion.reasoning or "").strip()
    listed = "".join(token for token, _ in completion.logprobs)
    known = tokenizer.get_added_vocab()
    start = next((own for token, own in _OPENINGS_OF_REASONING.items() if token in known), "")
    is_opened = opening.rstrip().endswith(start.strip()) or listed.startswith(start.strip())
    return opening if is_opened else opening + start, listed if reasoning in listed else reasoning


def tokens_added(completion: Completion, tokenizer: Any) -> int:
    """How many more tokens the server says that it read than a chat has under our template."""
    if not (completion.chat and completion.prompt_tokens):
        return 0
    opening = _in_template(chat_of(completion.prompt, completion.system), tokenizer)
    own = tokenizer(opening, add_special_tokens=False, verbose=False)["input_ids"]
    return completion.prompt_tokens - len(own)


def prompt_form(tokenizer: Any, longest: int) -> PromptForm:
    """A model with a very short context gets shorter replies, and no system prompt."""
    try:
        takes_system = _SYSTEM in _in_template(chat_of("Hello.", _SYSTEM), tokenizer)
    except CannotCheck:
        takes_system = False
    max_tokens = min(_TOKENS_PER_REPLY, longest // 4)
    has_room = max_tokens == _TOKENS_PER_REPLY
    system = _SYSTEM if takes_system and has_room else None
    return PromptForm(bool(tokenizer.chat_template), system, max_tokens)


def _in_template(messages: Messages, tokenizer: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception as error:  # a template may raise anything
        raise CannotCheck(
            f"The text is from a chat, and the model's chat template is absent or failed "
            f"({first_line(error)})."
        ) from None


@lru_cache(1 << 16)
def spellings(tokenizer: Any, token_id: int) -> tuple[str, ...]:
    """The ways in which servers write a token."""
    piece = tokenizer.convert_ids_to_tokens(token_id) or ""
    return tokenizer.decode([token_id]), piece, piece.replace("▁", " ")


@lru_cache(1)
def unreadable_tokens(tokenizer: Any, count: int) -> Tensor:
    """Marks the tokens that are special, only white space, or part of a character."""
    texts = tokenizer.batch_decode([[i] for i in range(min(count, len(tokenizer)))])
    marks = torch.ones(count, dtype=torch.bool)
    marks[: len(texts)] = torch.tensor([not text.strip() or "\ufffd" in text for text in texts])
    marks[[i for i in tokenizer.all_special_ids if i < count]] = True
    return marks


def random_prompts(tokenizer: Any, seed: str) -> Iterator[str]:
    """Requests about random words. They leave the model many close choices."""
    texts = (tokenizer.decode([i]) for i in range(min(tokenizer.vocab_size, _COMMON_TOKENS)))
    known = sorted({text.strip() for text in texts if text.strip().isalnum()})
    words = [word for word in known if re.fullmatch("[a-z]{5,}", word)]
    words = words if len(words) >= 100 else known
    if not words:
        raise CannotCheck("The tokenizer has no words to make prompts of. Give some as --examples.")
    draw = random.Random(seed)
    while True:
        first, second, third = draw.choices(words, k=3)
        if tokenizer.chat_template:
            yield f"Write a sentence about {first}, {second} and {third}."
        else:
            yield f"{first.capitalize()}, {second} and {third}"
