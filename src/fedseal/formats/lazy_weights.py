"""Tensors that are read one at a time, so that no model has to fit in memory."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from fedseal.errors import CannotCheck, first_line
from fedseal.models.layout import Shapes

# Other tensors may be infinite by design, as an attention mask is.
_MUST_BE_FINITE = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor's shape, and a function that reads its values."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    integer: bool = False
    doubt: str | None = None
    """Why a mark might be missed in these values, if the file does not hold them faithfully."""


Entries = dict[str, LazyTensor]


def in_memory(tensor: Tensor) -> LazyTensor:
    def read() -> Tensor:
        plain = tensor.detach()
        is_quantised = plain.is_quantized or type(plain).dequantize is not Tensor.dequantize
        return (plain.dequantize() if is_quantised else plain).to_dense().cpu()

    integer = not (tensor.is_floating_point() or tensor.is_quantized)
    return LazyTensor(tuple(tensor.shape), read, integer)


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

    @cached_property
    def shapes(self) -> Shapes:
        return {name: entry.shape for name, entry in self.entries.items()}

    def under(self, prefix: str) -> "LazyWeights":
        """Returns the tensors whose names begin with the prefix, without it."""
        names = [name for name in self.entries if name.startswith(prefix)]
        entries = {name.removeprefix(prefix): self.entries[name] for name in names}
        return LazyWeights(entries, self._must_be_finite)

    def __getitem__(self, name: str) -> Tensor:
        entry = self.entries[name]
        try:
            tensor = entry.read()
        except (RuntimeError, ValueError, TypeError, IndexError, OSError) as error:
            raise CannotCheck(f"The tensor {name} is damaged ({first_line(error)}).") from None
        if self._must_be_finite and name.endswith(_MUST_BE_FINITE):
            require_finite(name, tensor)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)
