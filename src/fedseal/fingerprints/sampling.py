"""Which parts of a large model are tested.

The parts are drawn from a secret seed and the tensors' shapes. So a thief cannot know which parts
to clean, and no part is chosen for what the noise is there. A claim holds the parts that this
draws: a change to the draw needs a new version of claims.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from fedseal.expansion import integers

Shapes = Mapping[str, tuple[int, ...]]
Blocks = dict[str, list[range]]
"""For each tensor, ranges of its flattened values. Each range holds whole rows."""

BLOCK_VALUES = 1 << 18
LEADING_BLOCK_VALUES = 1 << 22
_FEWEST_BLOCKS, _SMALLEST_BLOCK = 64, 1 << 14
_PROBE_VALUES = 1 << 12
_WIDEST_ROW = 1 << 20
_MOST_ALIGNED_VALUES, _MOST_ALIGNED_UNITS = 1 << 24, 1 << 13


@dataclass(frozen=True)
class Extent:
    """How many of a model's values are read, at most, for each part of the test."""

    values: int
    """For the test itself, in blocks that are spread over the tensors."""
    tensors: int
    """How many tensors those blocks may come from."""
    leading: int = 0
    """For the leading directions, which need tall blocks."""
    aligned: int = 0
    """For undoing a disguise, which needs whole matrices."""
    further: int = 0
    """For recipients who stand out, if the first values leave their score in doubt."""


OF_A_TRACE = Extent(1 << 25, 256, leading=1 << 24, aligned=1 << 26, further=1 << 29)


@dataclass(frozen=True)
class Sampling:
    """One secret draw."""

    extent: Extent
    seed: bytes = field(repr=False)
    population: Shapes | None = None
    """The tensors to draw from. By default they are those that the suspect has."""

    def applies_to(self, values: int) -> bool:
        """Whether a model of this size is read only in part."""
        return self.population is not None or values > self.extent.values

    def blocks(self, shapes: Shapes, further: int = 0) -> Blocks:
        """An equal share from each tensor, so that any tensor that a thief kept is seen."""
        population, left = self.population or shapes, further or self.extent.values
        size = min(max(left // _FEWEST_BLOCKS, _SMALLEST_BLOCK), BLOCK_VALUES)
        count = len(population) if further else self.extent.tensors
        names = self._in_secret_order(population, left // max(count, 1))[:count]
        blocks = {}
        # What a small tensor leaves of its share goes to the larger ones.
        for place, name in enumerate(sorted(names, key=lambda name: math.prod(population[name]))):
            share = max(left // (len(names) - place), _SMALLEST_BLOCK)
            number = -(-share // size)
            blocks[name] = self._drawn(name, population[name], share // number, number)
            left -= sum(map(len, blocks[name]))
        return _among(shapes, population, blocks)

    def leading_blocks(self, shapes: Shapes) -> Blocks:
        population, left, blocks = self.population or shapes, self.extent.leading, {}
        names = self._in_secret_order(population, LEADING_BLOCK_VALUES)
        for name in (name for name in names if len(population[name]) > 1):
            if left > 0:
                blocks[name] = self._drawn(name, population[name], LEADING_BLOCK_VALUES, 1)
                left -= len(blocks[name][0])
        return _among(shapes, population, blocks)

    def probes(self, shapes: Shapes) -> dict[str, range]:
        """A few of each drawn tensor's values, which show whether a suspect has it as it is."""
        return {name: own[0][:_PROBE_VALUES] for name, own in self.blocks(shapes).items()}

    def aligned_shapes(self, shapes: Shapes) -> dict[str, tuple[int, ...]]:
        """The matrices on which a disguise is sought. Of a large one, only the first rows count.

        The tallest comes first: it is usually the vocabulary, whose rows nobody can reorder.
        """
        population = self.population or shapes
        cut = {name: first_rows(shape) for name, shape in population.items() if len(shape) > 1}
        names = self._in_secret_order(cut, _SMALLEST_BLOCK)
        names = [name for name in names if cut[name][0] > 0 and cut[name][1] <= _MOST_ALIGNED_UNITS]
        tallest = max(names, key=lambda name: population[name][0], default=None)
        names.sort(key=lambda name: (name != tallest, cut[name] != population[name]))
        chosen, left = {}, self.extent.aligned
        for name in names:
            if math.prod(cut[name]) <= left:
                chosen[name] = cut[name]
                left -= math.prod(cut[name])
        return {name: own for name, own in chosen.items() if shapes.get(name) == population[name]}

    def everything_read(self, shapes: Shapes) -> Blocks:
        """Every range that a test of this extent can ask for, apart from the further values."""
        aligned = {name: [range(math.prod(s))] for name, s in self.aligned_shapes(shapes).items()}
        read: Blocks = {}
        for blocks in (self.blocks(shapes), self.leading_blocks(shapes), aligned):
            for name, own in blocks.items():
                # A tensor's first values are what tells one layer or round from another.
                first = range(min(math.prod(shapes[name]), _SMALLEST_BLOCK))
                read.setdefault(name, [first]).extend(own)
        return read

    def _in_secret_order(self, shapes: Shapes, share: int) -> list[str]:
        """A tensor that cannot fill a share is less likely to come early."""
        sizes = {name: min(math.prod(shape), max(share, 1)) for name, shape in shapes.items()}
        places = {
            name: int(integers(self.seed, f"order/{name}", 1, 1 << 62)) // size
            for name, size in sizes.items()
            if size
        }
        return sorted(places, key=lambda name: (places[name], name))

    def _drawn(self, name: str, shape: tuple[int, ...], values: int, count: int) -> list[range]:
        """One block from each of `count` equal stretches of the tensor."""
        width = width_of(shape)
        starts = range(0, math.prod(shape), max(values // width, 1) * width)
        count = min(count, len(starts))
        draws = integers(self.seed, f"blocks/{name}/{values}", count, 1 << 62).tolist()
        blocks = []
        for place, draw in enumerate(draws):
            stretch = starts[place * len(starts) // count : (place + 1) * len(starts) // count]
            start = stretch[draw % len(stretch)]
            blocks.append(range(start, min(start + starts.step, starts.stop)))
        return blocks


def width_of(shape: tuple[int, ...]) -> int:
    """The length of a row, when a tensor is seen as a matrix. Stacked matrices give their own."""
    width = math.prod(shape)
    for size in (size for size in shape if size > 1):
        width //= size
        if width <= _WIDEST_ROW:
            break
    return max(width, 1)


def first_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of as much of a matrix as can be aligned in bounded memory."""
    rows = _MOST_ALIGNED_VALUES // max(math.prod(shape[1:]), 1)
    return min(shape[0], rows, _MOST_ALIGNED_UNITS), *shape[1:]


def _among(shapes: Shapes, population: Shapes, blocks: Blocks) -> Blocks:
    return {name: own for name, own in blocks.items() if shapes.get(name) == population[name]}
