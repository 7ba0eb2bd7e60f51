"""The tensors that never train. They are stored once, and sent only to a client that lacks them."""

from functools import cached_property
from pathlib import Path

from torch import nn

from fedseal.fingerprints.marking import model_hash, tensor_hashes
from fedseal.models.layout import Layout
from fedseal.models.weights import Weights, tensors_of
from fedseal.storage import pack, read_bytes, unpack, write_atomically

FROZEN_FILE = "frozen.safetensors"


class FrozenTensors:
    """A party's frozen tensors: those of its model, until it takes others in their place."""

    def __init__(self, model: nn.Module, layout: Layout, folder: Path) -> None:
        own, sent = tensors_of(model), set(layout.body)
        self.weights = {name: own[name].detach() for name in layout.frozen if name not in sent}
        self._file = folder / FROZEN_FILE

    @cached_property
    def digest(self) -> str | None:
        return model_hash(tensor_hashes(self.weights)) if self.weights else None

    def take_from(self, others: Weights) -> bool:
        """Whether `others` holds them all, in which case those now stand."""
        if not self.weights or not all(
            name in others and others[name].shape == own.shape for name, own in self.weights.items()
        ):
            return False
        self.weights = {name: others[name].to(own) for name, own in self.weights.items()}
        vars(self).pop("digest", None)
        return True

    def take_stored(self) -> bool:
        if not (self.weights and self._file.exists()):
            return False
        return self.take_from(unpack(read_bytes(self._file, "frozen tensors"), str(self._file)))

    def store(self, *, replace: bool = False) -> None:
        if self.weights and (replace or not self._file.exists()):
            write_atomically(self._file, pack(self.weights), secret=True)
