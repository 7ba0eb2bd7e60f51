"""Reading a language model's text, from a file or by sending it prompts."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fedseal.errors import CannotCheck
from fedseal.fingerprints.queries.architecture import Architecture
from fedseal.fingerprints.queries.inquiry import Direction, Inquiry, doubling
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.fingerprints.queries.text_refit import TextRefit, surprisal
from fedseal.fingerprints.queries.tokens import (
    Passage,
    passages_of,
    random_prompts,
    tokens_added,
)
from fedseal.suspects.text import Completion
from fedseal.suspects.transcripts.transcript import Transcript

DEFAULT_PROMPTS = 500
_FIRST_PROMPTS = 12
_FIRST_TOKENS = 1000
_LINES_TO_JUDGE_BY = 8


class TextInquiry(Inquiry):
    """Text that is given. It is tested after 1,000 tokens, and whenever they have doubled."""

    method, unit, answers_supplied_by_user = "text", "tokens", True

    def __init__(
        self,
        transcript: Transcript[Completion],
        count: int | None,
        architecture: Architecture,
        surrogate: Surrogate,
    ) -> None:
        """The first `count` replies are read, or all of them."""
        self._transcript, completions = transcript, transcript.exchanges[:count]
        self._tokenizer = architecture.tokenizer()
        config = getattr(architecture.module, "config", None)
        if not architecture.writes_text or getattr(config, "is_encoder_decoder", False):
            raise CannotCheck("Text is traced to a causal language model, and --model is not one.")
        architecture.release(surrogate.marked)
        self._longest = architecture.longest_text
        self._refits: dict[Surrogate, TextRefit] = {}
        self._seen: set[str] = set()
        self._chat = self._is_chat(completions, architecture.variants(surrogate)[0])
        self._passages = self._new_passages(completions)
        self._used = 0
        if not self._passages:
            transcript.finish()  # so that the next trace does not go on from empty replies
            raise CannotCheck("The suspect wrote no text.")
        self.test_points = doubling(
            _FIRST_TOKENS, sum(passage.written for passage in self._passages)
        )

    def misfit(self, surrogate: Surrogate) -> float:
        return surprisal(surrogate, self._passages[: 4 * _LINES_TO_JUDGE_BY])

    def gather(self, count: int, guide: Surrogate) -> None:
        totals = itertools.accumulate(passage.written for passage in self._passages)
        self._used = 1 + sum(total < count for total in totals)

    def direction(self, surrogate: Surrogate) -> Direction:
        return self._refitted(surrogate).direction()

    def direction_towards(self, other: Surrogate, surrogate: Surrogate) -> Direction:
        return self._refitted(surrogate).direction_towards(other)

    def finish(self) -> list[str]:
        notes = self._transcript.finish()
        added = tokens_added(self._transcript.exchanges[0], self._tokenizer)
        if abs(added) > 1:  # servers differ in whether they add a first token
            notes.append(
                f"The server read {abs(added)} tokens {'more' if added > 0 else 'fewer'} than it "
                "was sent, so it has a prompt or a chat template of its own. That makes a trace "
                "need more text. If the server has the route /v1/completions, try that."
            )
        return notes

    def _refitted(self, surrogate: Surrogate) -> TextRefit:
        if surrogate not in self._refits:
            self._refits[surrogate] = TextRefit(surrogate, self._tokenizer)
        refit = self._refits[surrogate]
        refit.add(self._passages[refit.passages : self._used])
        return refit

    def _cut(self, completions: Iterable[Completion], chat: bool) -> list[Passage]:
        cut = (passages_of(c, self._tokenizer, chat, self._longest) for c in completions)
        return list(itertools.chain(*cut))

    def _new_passages(self, completions: list[Completion]) -> list[Passage]:
        """A repeated reply adds nothing, and would outweigh the others."""
        new = {repr((c.system, c.prompt, c.reasoning, c.text)): c for c in completions}
        new = {key: completion for key, completion in new.items() if key not in self._seen}
        self._seen |= new.keys()
        return self._cut(new.values(), self._chat)

    def _is_chat(self, completions: list[Completion], surrogate: Surrogate) -> bool:
        """Where the lines do not say, the reading that makes the text more likely."""
        unclear = [replace(c, temperature=None) for c in completions if c.chat is None and c.text]
        if not (unclear and self._tokenizer.chat_template):
            return False
        readings = [self._cut(unclear[:_LINES_TO_JUDGE_BY], chat) for chat in (False, True)]
        if not all(readings):
            return False
        return surprisal(surrogate, readings[1]) < surprisal(surrogate, readings[0])


class PromptInquiry(TextInquiry):
    """Text that is asked for. It is tested after 12 prompts, and whenever they have doubled."""

    unit = "prompts"

    def __init__(
        self,
        transcript: Transcript[Completion],
        given: Sequence[str] | None,
        cap: int | None,
        architecture: Architecture,
        surrogate: Surrogate,
    ) -> None:
        """Without `given` prompts, random ones are sent."""
        asked = [str(completion.prompt) for completion in transcript.exchanges]
        last = transcript.limit(cap)
        self._prompts: Iterator[str]
        if given:
            unasked = list((Counter(given) - Counter(asked)).elements())
            self._prompts = iter(unasked)
            last = min(last or DEFAULT_PROMPTS, len(asked) + len(unasked))
        else:
            seed = (
                transcript.saved_origin and transcript.saved_origin.seed
            ) or surrogate.marking.id
            self._prompts = random_prompts(architecture.tokenizer(), seed)
            # Going on from supplied prompts must not make them pass for random ones.
            self.answers_supplied_by_user = asked != self._next_prompts(len(asked))
        first = doubling(_FIRST_PROMPTS, last or DEFAULT_PROMPTS)[0]
        transcript.extend(first, self._next_prompts)
        super().__init__(transcript, first, architecture, surrogate)
        self.plan_tests(_FIRST_PROMPTS, last, DEFAULT_PROMPTS)
        self.saved_at = transcript.path

    def gather(self, count: int, guide: Surrogate) -> None:
        self._transcript.extend(count, self._next_prompts)
        self._passages += self._new_passages(self._transcript.exchanges[:count])
        self._used = len(self._passages)

    def finish(self) -> list[str]:
        notes = super().finish()
        replies = {(c.reasoning, c.text) for c in self._transcript.exchanges}
        if len(replies) == 1 and len(self._transcript) > 1:
            raise CannotCheck("The suspect gave the same reply to every prompt.")
        return notes

    def _next_prompts(self, count: int) -> list[str]:
        return list(itertools.islice(self._prompts, count))
