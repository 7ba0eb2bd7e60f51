"""Which of a message's records of arrays get a fingerprint, and putting it on them."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, RecordDict

from fedseal.errors import FedsealError, first_line
from fedseal.federation.likeness import LEAST_VALUES, resembles, shared_names
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.models.weights import Weights

_LEAST_SHARE = 0.1


class RecordCopies:
    """Makes each recipient's copies of the records that a strategy sends.

    The records named in `marked` always get a fingerprint. Those in `unmarked` never do, unless
    one is the model itself.
    """

    def __init__(
        self, keeper: Fingerprinter, marked: Collection[str], unmarked: Collection[str]
    ) -> None:
        self.keeper, self._marked, self.unmarked = keeper, _as_set(marked), _as_set(unmarked)
        if both := self._marked & self.unmarked:
            raise FedsealError(f"The record '{min(both)}' is in both marked and unmarked.")
        # Each record is kept with its weights, so that its id cannot pass to another.
        self._decoded: dict[int, tuple[ArrayRecord, Weights]] = {}

    def begin_messages(self) -> None:
        """Forget the last messages' records, which the strategy may since have changed."""
        self._decoded = {}

    def weights_of(self, record: ArrayRecord) -> Weights:
        """Decoded once for all the messages that share the record."""
        if id(record) not in self._decoded:
            self._decoded[id(record)] = record, float_weights(record)
        return self._decoded[id(record)][1]

    def beside_model(self, content: RecordDict, model_key: str) -> list[str]:
        """The message's other records that hold weights."""
        records = content.array_records
        others = [key for key in records if key != model_key and key not in self.unmarked]
        for key in others:
            if key not in self._marked and self._holds_weights(key, content, model_key):
                self._marked.add(key)
        return [key for key in others if key in self._marked]

    def _holds_weights(self, key: str, content: RecordDict, model_key: str) -> bool:
        own, model = (self.weights_of(content.array_records[k]) for k in (key, model_key))
        if resembles(own, model):
            return True
        if _size(own) < min(LEAST_VALUES, _LEAST_SHARE * _size(model)):
            return False
        if shared_names(own, model):
            raise FedsealError(
                f"The record '{key}' has the model's tensors with unrelated values. If it is "
                f"another model, give FingerprintStrategy marked=['{key}']. If it holds no "
                f"weights, as a control variate or a momentum, give unmarked=['{key}']."
            )
        return True

    def copy_beside_model(self, content: RecordDict, key: str, to: str, round: int) -> ArrayRecord:
        try:
            return self.copy_of(content.array_records[key], to, round)
        except FedsealError as error:
            raise FedsealError(
                f"The record '{key}' cannot be fingerprinted. {error} If it holds no weights, give "
                f"FingerprintStrategy unmarked=['{key}']."
            ) from None

    def copy_of(self, record: ArrayRecord, to: str, round: int) -> ArrayRecord:
        return replaced(record, self.keeper.issue(self.weights_of(record), to, round))


def key_of_model(content: RecordDict, model: ArrayRecord) -> str | None:
    """The record that is `model`, or else the first of those with most of its tensors."""
    records = content.array_records

    def likeness(key: str) -> tuple[bool, int, int]:
        shared = [name for name in records[key] if name in model]
        same = sum(records[key][name].data == model[name].data for name in shared)
        return records[key] is model, len(shared), same

    return max(records, key=likeness) if len(records) > 1 else next(iter(records), None)


def float_tensors(readers: Mapping[str, Callable[[], np.ndarray]]) -> Weights:
    """Each reader decodes one array of a message. Only floats can carry an offset."""
    try:
        arrays = {name: read() for name, read in readers.items()}
        return {
            n: torch.from_numpy(array) for n, array in arrays.items() if array.dtype.kind == "f"
        }
    except (TypeError, ValueError, EOFError) as error:
        raise FedsealError(f"An array cannot be read ({first_line(error)}).") from None


def float_weights(record: ArrayRecord) -> Weights:
    return float_tensors({name: array.numpy for name, array in record.items()})


def replaced(record: ArrayRecord, weights: Weights) -> ArrayRecord:
    """In the record's own order, since some strategies match arrays by position."""
    return ArrayRecord(
        {n: Array(weights[n].numpy()) if n in weights else array for n, array in record.items()}
    )


def _size(weights: Weights) -> int:
    return sum(tensor.numel() for tensor in weights.values())


def _as_set(keys: Collection[str]) -> set[str]:
    return {keys} if isinstance(keys, str) else set(keys)
