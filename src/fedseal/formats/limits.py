"""What no real model exceeds, so that a small hostile file cannot take much time or memory."""

from pathlib import Path

from fedseal.errors import CannotCheck
from fedseal.formats.stored_model import StoredModel

MAX_TENSORS = 250_000
MAX_NAME_LENGTH = 1000
_MAX_NAME_PARTS = 64
_MAX_AXES = 16
_MAX_VALUES_A_BYTE = 256  # tied layers, sparse tensors and compression all give more than one
_ALWAYS_ALLOWED_VALUES = 1 << 26


def require_few_tensors(count: int) -> None:
    if count > MAX_TENSORS:
        raise CannotCheck(f"The model states over {MAX_TENSORS:,} tensors, which no real one has.")


def require_plausible(path: Path | str, model: StoredModel, stored: int) -> None:
    """Refuses names and shapes that `stored` bytes are too few for. No tensor is read."""
    require_few_tensors(len(model.entries))
    for name, entry in model.entries.items():
        if len(name) > MAX_NAME_LENGTH or name.count(".") >= _MAX_NAME_PARTS:
            raise CannotCheck(f"{path} is damaged: the name {name[:60]!r} goes on for too long.")
        if len(entry.shape) > _MAX_AXES or min(entry.shape, default=0) < 0:
            raise CannotCheck(f"{path} is damaged: {name!r} has a shape that no tensor has.")
    values = sum(entry.size for entry in model.entries.values())
    if values > max(_MAX_VALUES_A_BYTE * stored, _ALWAYS_ALLOWED_VALUES):
        raise CannotCheck(f"{path} is damaged: it states {values:,} values in {stored:,} bytes.")
