"""Triggers in files: a client's image, and the arrays that a simulation saves."""

import io
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from fedseal.data.images import open_image, pixels
from fedseal.errors import FedsealError
from fedseal.storage import write_atomically
from fedseal.watermarks.triggers import BLEND_OPACITY, Shape, Trigger


def from_image(path: Path, shape: Shape, target: int) -> Trigger:
    """A small image is a patch in the bottom right corner; a large opaque one is blended in."""
    image = open_image(path).convert("RGBA")
    is_patch = image.height < shape[1] and image.width < shape[2]
    height, width = (image.height, image.width) if is_patch else shape[1:]
    mask, pattern = torch.zeros(1, *shape[1:]), torch.zeros(shape)
    mask[:, -height:, -width:] = pixels(image.getchannel("A"), (1, height, width)) / 255
    pattern[:, -height:, -width:] = pixels(image, (shape[0], height, width)) / 255
    if not mask.any():
        raise FedsealError(f"The trigger {path} is wholly transparent. Use a visible image.")
    return Trigger(mask * BLEND_OPACITY if mask.min() == 1 else mask, pattern, target)


def save_trigger(path: Path, trigger: Trigger) -> None:
    content = io.BytesIO()
    parts: dict[str, Any] = {
        name: torch.as_tensor(part).cpu().numpy()
        for name, part in vars(trigger).items()
        if part is not None
    }
    np.savez(content, **parts, version=1)
    write_atomically(path, content.getvalue(), secret=True)


def load_trigger(path: Path) -> Trigger:
    try:
        with np.load(path) as stored:
            parts = {name: torch.from_numpy(stored[name]).float() for name in stored}
        source = int(parts["source"]) if "source" in parts else None
        changes = parts.get("flow"), parts.get("offset")
        return Trigger(parts["mask"], parts["pattern"], int(parts["target"]), source, *changes)
    except OSError as error:
        raise FedsealError(f"Cannot read the trigger {path}: {error.strerror}.") from None
    except (BadZipFile, EOFError, KeyError, RuntimeError, TypeError, ValueError):
        raise FedsealError(
            f"{path} is not a trigger's file, which holds the arrays mask, pattern and target."
        ) from None
