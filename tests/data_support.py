"""Real images, and ways of storing them."""

import numpy as np
from PIL import Image
from support import sample

from fedseal.simulation.data import sources
from fedseal.simulation.data.reading import Reading

IMAGES = (sample()[0][:60, 0] * 255).round().byte().numpy()
LABELS = sample()[1][:60].numpy()


def load(path, by_client=False, **settings):
    return sources.load(str(path), Reading.checked(settings), by_client)


def npz(folder, images=IMAGES, labels=LABELS, **others):
    arrays = {"x_train": images, "y_train": labels, "x_test": images, "y_test": labels}
    np.savez(folder / "own.npz", **arrays | others)
    return folder / "own.npz"


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(path)


def as_bytes(examples):
    return (255 * examples.inputs()).round().long().numpy()
