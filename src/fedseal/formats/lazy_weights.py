"""Tensors that are read in pieces, so that no model and no tensor has to fit in memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fedseal.errors import CannotCheck, first_line
from fedseal.models.layout import Shapes

# Other tensors may be infinite by design, as an attention mask is.
_MUST_BE_FINITE = ("weight", "bias", "running_mean", "running_var")
PIECE_VALUES = 1 << 20
_COMPARED_AT_ONCE = 1 << 16
_MOST_VALUES_CHECKED = 1 << 25

ReadRange = Callable[[int, int], Tensor]


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor's shape, and a function that reads its values."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    integer: bool = False
    doubt: str | None = None
    """Why a mark might be missed in these values, if the file does not hold them faithfully."""
    read_range: ReadRange | None = None
    """Reads only the values from `start` to `stop` of the flattened tensor, as a vector.

    Whoever replaces `read` by a function that gives other values must replace this too.
    """
    dtype: torch.dtype | None = None
    """The type of the values, if it is known without reading them."""
    digest: str | None = None
    """A hash of the type, the shape and the values, if it is known without reading them."""
    is_blank: bool = False
    """Whether it only holds a place with zeros, so that a writer may leave a hole in the file."""

    @staticmethod
    def blank(shape: tuple[int, ...], dtype: torch.dtype | None) -> "LazyTensor":
        def zeros(start: int, stop: int) -> Tensor:
            return torch.zeros(stop - start, dtype=dtype)

        return replace(LazyTensor.from_ranges(shape, zeros, dtype), is_blank=True)

    @staticmethod
    def from_ranges(
        shape: tuple[int, ...], read_range: ReadRange, dtype: torch.dtype | None = None
    ) -> "LazyTensor":
        def read() -> Tensor:
            return read_range(0, math.prod(shape)).view(shape)

        integer = dtype is not None and not dtype.is_floating_point
        return LazyTensor(shape, read, integer, read_range=read_range, dtype=dtype)

    @staticmethod
    def from_rows(
        shape: tuple[int, ...],
        read_rows: ReadRange,
        width: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> "LazyTensor":
        """For a form that decodes whole rows of `width` values, by default the last axis's."""
        row = max(width or math.prod(shape[-1:]), 1)

        def read_range(start: int, stop: int) -> Tensor:
            first = start // row
            values = read_rows(first, -(-stop // row)).reshape(-1)
            return values[start - first * row : stop - first * row]

        return LazyTensor.from_ranges(shape, read_range, dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * (self.dtype or torch.float32).itemsize

    def as_type(self, dtype: torch.dtype | None) -> "LazyTensor":
        if dtype in (None, self.dtype):
            return self
        return self.changed(lambda values, _start: values.to(dtype), dtype)

    def changed(
        self, change: Callable[[Tensor, int], Tensor], dtype: torch.dtype | None
    ) -> "LazyTensor":
        """`change` gets a vector of values and the position of the first, and gives new ones."""
        if read_range := self.read_range:
            return LazyTensor.from_ranges(
                self.shape, lambda start, stop: change(read_range(start, stop), start), dtype
            )
        return LazyTensor(
            self.shape, lambda: change(self.read().reshape(-1), 0).view(self.shape), dtype=dtype
        )

    def ranges(self) -> ReadRange:
        """A reader of ranges. If the form has none, it holds the whole tensor while it lives."""
        if self.read_range:
            return self.read_range
        flat = self.read().reshape(-1)
        return lambda start, stop: flat[start:stop]

    def pieces(self, values: int = PIECE_VALUES) -> Iterator[Tensor]:
        """All the values in order, as vectors, which must not be changed."""
        read = self.ranges()
        for start in range(0, self.size, values):
            yield read(start, min(start + values, self.size))


Entries = dict[str, LazyTensor]


def in_memory(tensor: Tensor) -> LazyTensor:
    is_quantised = tensor.is_quantized or type(tensor).dequantize is not Tensor.dequantize

    def read() -> Tensor:
        plain = tensor.detach()
        return (plain.dequantize() if is_quantised else plain).to_dense().cpu()

    integer = not (tensor.is_floating_point() or tensor.is_quantized)
    entry = LazyTensor(
        tuple(tensor.shape), read, integer, dtype=None if is_quantised else tensor.dtype
    )
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not is_dense(tensor):
        return entry
    if not tensor.is_contiguous():
        return entry
    return replace(entry, read_range=lambda start, stop: tensor.detach().view(-1)[start:stop].cpu())


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def have_same_values(first: LazyTensor, second: LazyTensor) -> bool:
    if first.digest and second.digest:
        return first.digest == second.digest
    pairs = zip(first.pieces(_COMPARED_AT_ONCE), second.pieces(_COMPARED_AT_ONCE))
    return first.shape == second.shape and all(torch.equal(*pair) for pair in pairs)


def require_finite(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point() or not tensor.numel():
        return
    extremes = (tensor.float() if tensor.element_size() == 1 else tensor).aminmax()
    if not all(extreme.isfinite() for extreme in extremes):
        raise CannotCheck(f"The tensor {name} holds NaN or infinite values: the model is damaged.")


class LazyWeights(Mapping[str, Tensor]):
    """A mapping of names to tensors that reads a tensor each time it is asked for."""

    def __init__(self, entries: Mapping[str, LazyTensor], must_be_finite: bool = True) -> None:
        """With `must_be_finite`, reading a weight or a bias that holds NaN is an error."""
        self.entries, self._must_be_finite = dict(entries), must_be_finite

    @staticmethod
    def of(weights: Mapping[str, Tensor]) -> "LazyWeights":
        if isinstance(weights, LazyWeights):
            return LazyWeights(weights.entries)
        return LazyWeights({name: in_memory(tensor) for name, tensor in weights.items()})

    @staticmethod
    def unchecked(weights: Mapping[str, Tensor]) -> "LazyWeights":
        """For weights of one's own, which may hold any values."""
        return LazyWeights(LazyWeights.of(weights).entries, must_be_finite=False)

    @cached_property
    def shapes(self) -> Shapes:
        return {name: entry.shape for name, entry in self.entries.items()}

    def only(self, names: Iterable[str]) -> "LazyWeights":
        return LazyWeights({name: self.entries[name] for name in names}, self._must_be_finite)

    def under(self, prefix: str) -> "LazyWeights":
        """Returns the tensors whose names begin with the prefix, without it."""
        names = [name for name in self.entries if name.startswith(prefix)]
        entries = {name.removeprefix(prefix): self.entries[name] for name in names}
        return LazyWeights(entries, self._must_be_finite)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries.values())

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def ranges(self, name: str) -> ReadRange:
        """A reader of ranges of one flattened tensor, which checks them as a whole one is."""
        with _as_damage_of(name):
            read_range = self.entries[name].ranges()

        def read(start: int, stop: int) -> Tensor:
            with _as_damage_of(name):
                return self._checked(name, read_range(start, stop))

        return read

    def first_values(self, name: str, count: int) -> Tensor:
        return self.ranges(name)(0, min(count, self.entries[name].size))

    def require_undamaged(self) -> None:
        """Reads a small model through. A large one is checked only where it is read later."""
        if self.size <= _MOST_VALUES_CHECKED:
            for name in self.entries:
                self[name]

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        if self._must_be_finite and name.endswith(_MUST_BE_FINITE):
            require_finite(name, tensor)
        return tensor

    def __getitem__(self, name: str) -> Tensor:
        entry = self.entries[name]
        with _as_damage_of(name):
            return self._checked(name, entry.read())

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


@contextmanager
def _as_damage_of(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, IndexError, OSError) as error:
        raise CannotCheck(f"The tensor {name} is damaged ({first_line(error)}).") from None
