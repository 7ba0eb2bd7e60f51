"""What the fingerprinting strategies of Flower's two APIs share."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from fedseal.errors import FedsealError, first_line
from fedseal.fingerprints.issuing import recipient_name
from fedseal.models.weights import Weights


class NodeNames:
    """The name under which each node is on record: the one given, or else its id."""

    def __init__(self, names: Mapping[int, str] | None) -> None:
        self._names = {str(node): recipient_name(name) for node, name in (names or {}).items()}

    def of(self, node: int | str) -> str:
        return self._names.get(str(node), str(node))


def float_tensors(readers: Mapping[str, Callable[[], np.ndarray]]) -> Weights:
    """Each reader decodes one array of a message. Only floats can carry an offset."""
    try:
        arrays = {name: read() for name, read in readers.items()}
        return {
            n: torch.from_numpy(array) for n, array in arrays.items() if array.dtype.kind == "f"
        }
    except (TypeError, ValueError, EOFError) as error:
        raise FedsealError(f"An array cannot be read ({first_line(error)}).") from None
