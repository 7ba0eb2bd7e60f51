"""Refitting an unmarked language model to a suspect's text, in one pass.

A sum of gradients lies in the few hundred directions that all tokens share. Rounding fills those
too, so its score stalls however much text there is. Here each batch is compared with the model as
it has been moved so far, and adds only what earlier batches have not explained.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional as F

from fedseal.fingerprints.queries.likelihood import TextReader, Weighing
from fedseal.fingerprints.queries.moved_model import MovedModel, written_logits
from fedseal.fingerprints.queries.surrogate import Surrogate
from fedseal.fingerprints.queries.tokens import Passage
from fedseal.formats.lazy_weights import LazyWeights

_TOKENS_AT_ONCE = 320
_SHARE_EXPLAINED = 0.7
"""The rest of an error is put down to the server's arithmetic, and to the network's bends."""


class TextRefit:
    """Kaczmarz's method: each step is the shortest that explains its batch along one gradient."""

    def __init__(self, surrogate: Surrogate, tokenizer: Any) -> None:
        self._surrogate, self._reader = surrogate, TextReader(tokenizer)
        self._model = MovedModel(surrogate)
        self._steps: list[tuple[list[Passage], Weighing, float]] = []
        self.passages = 0

    def add(self, passages: Sequence[Passage]) -> None:
        for batch in _batches(passages):
            logits = self._model.logits(batch)
            found = self._reader.compare(batch, logits.detach())
            logits.backward(found.slopes)
            length, size = self._model.gradient_length(), 0.0
            if 0 < length < math.inf:
                whole_offset = math.sqrt(self._model.size) / length
                explaining = _SHARE_EXPLAINED * found.distance / length**2
                size = min(explaining, found.longest_step, whole_offset)
            self._model.step(size)
            self._steps.append((batch, found.weighing, size))
        self.passages += len(passages)

    def direction(self) -> LazyWeights:
        return self._model.direction()

    def direction_towards(self, writer: Surrogate) -> LazyWeights:
        """What the same steps would be expected to give if that model had written the text."""
        model = MovedModel(self._surrogate)
        for batch, weighing, size in self._steps:
            with torch.no_grad():
                theirs = written_logits(writer, batch)
            ours = model.logits(batch)
            ours.backward(weighing.expected_slopes(ours.detach(), theirs))
            model.step(size)
        return model.direction()


@torch.no_grad()
def surprisal(surrogate: Surrogate, passages: Sequence[Passage]) -> float:
    """How far the model is from the first passages, in nats a token."""
    batch = next(_batches(passages))
    written = torch.tensor([token for p in batch for token in p.ids[-p.written :]])
    return float(F.cross_entropy(written_logits(surrogate, batch), written))


def _batches(passages: Sequence[Passage]) -> Iterator[list[Passage]]:
    by_temperature: dict[float | None, list[Passage]] = defaultdict(list)
    for passage in passages:
        by_temperature[passage.temperature].append(passage)
    for alike in by_temperature.values():
        batch: list[Passage] = []
        for passage in sorted(alike, key=lambda passage: len(passage.ids)):
            if batch and len(passage.ids) * (len(batch) + 1) > _TOKENS_AT_ONCE:
                yield batch
                batch = []
            batch.append(passage)
        yield batch
