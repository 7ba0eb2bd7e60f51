"""Which of the changes that were undone are disguises, and not what training does anyway."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import torch

from fedseal.suspects.alignment.axes import Permutation
from fedseal.suspects.alignment.match import Match
from fedseal.suspects.alignment.mixing import Mixing

RENAMED = "renamed tensors"
_LEAST_MOVED = 0.25


def disguises_in(matches: Mapping[str, Match], is_rescaled: bool) -> tuple[str, ...]:
    """Hidden units lie between two matrices, so a change to one alone keeps no answer.

    A new head, another set of classes or a longer vocabulary is therefore no disguise.
    """
    matrices: Counter[str] = Counter()
    resized: dict[tuple[int, int], set[int]] = defaultdict(set)
    for name, match in matches.items():
        words = {RENAMED} if match.name != name else set()
        for axis, change in enumerate(match.changes):
            if isinstance(change, Mixing) and len(change.source) > 1:
                words.add("mixed attention heads")
            elif not isinstance(change, Permutation):
                words.add("rotated residual stream")
            elif change.found != change.size:
                resized[change.found, change.size].add(axis)
            elif (change.source != torch.arange(change.size)).float().mean() > _LEAST_MOVED:
                words.add("permuted units")
        matrices.update(words)
    found = {words for words, count in matrices.items() if count >= min(len(matches), 2)}
    if any(len(axes) == 2 for axes in resized.values()) or len(resized) > 2:
        found.add("added or removed units")
    return tuple(sorted(found | ({"rescaled units"} if is_rescaled else set())))
