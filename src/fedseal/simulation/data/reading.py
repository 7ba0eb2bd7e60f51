"""The settings that say how to read a source, where its files leave that open."""

from typing import Literal

from pydantic import PositiveFloat, field_validator

from fedseal.settings import Settings

_MAX_SIDE = 8192


class Reading(Settings):
    """How to take the inputs of a source."""

    kind: Literal["auto", "features"] = "auto"
    size: tuple[int, int] | None = None
    pixel_max: PositiveFloat | None = None
    channels: Literal["auto", "first", "last"] = "auto"
    subfolders: Literal["auto", "merge"] = "auto"
    unseen_classes: Literal["refuse", "keep"] = "refuse"
    uneven_scales: Literal["refuse", "keep"] = "refuse"
    label: str | None = None
    numbers: tuple[str, ...] | None = None
    categories: tuple[str, ...] | None = None
    ignore: tuple[str, ...] | None = None
    decimal: Literal[".", ","] | None = None

    @field_validator("label", mode="before")
    @classmethod
    def _a_number_is_a_name(cls, label: object) -> object:
        if isinstance(label, str) and not label.strip():
            raise ValueError("name the column to predict")
        return str(label) if type(label) is int else label

    @field_validator("numbers", "categories", "ignore", mode="before")
    @classmethod
    def _one_column_is_a_list(cls, names: object) -> object:
        names = [names] if isinstance(names, str | int) else names
        return list(map(str, names)) if isinstance(names, list | tuple) else names

    @field_validator("size", mode="before")
    @classmethod
    def _is_a_pair(cls, size: object) -> object:
        is_pair = isinstance(size, list | tuple) and len(size) == 2
        if size is not None and not is_pair:
            raise ValueError("write [height, width], as in [32, 32]")
        return size

    @field_validator("size")
    @classmethod
    def _has_pixels(cls, size: tuple[int, int] | None) -> tuple[int, int] | None:
        if size and not all(1 <= side <= _MAX_SIDE for side in size):
            raise ValueError(f"the height and the width must each be from 1 to {_MAX_SIDE}")
        return size
