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
from fedseal.suspects.text import Alternatives, Completion

LONGEST_PASSAGE = 512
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
    opening = _in_template(prompt, tokenizer) if chat else prompt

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


def _in_template(prompt: Any, tokenizer: Any) -> str:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception as error:  # a template may raise anything
        raise CannotCheck(
            f"The text is from a chat, and the model's chat template is absent or failed "
            f"({first_line(error)})."
        ) from None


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
