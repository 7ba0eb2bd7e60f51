"""The sample of Fashion-MNIST that is installed with the package."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedseal.data.examples import as_input
from fedseal.default_device import ignores_default_device

SAMPLE = Path(__file__).parent / "sample" / "fashion-mnist.npz"


@ignores_default_device
def sample_data(*, test: bool = False) -> TensorDataset:
    """Load the embedded sample of Fashion-MNIST, which needs no download.

    Args:
        test: Whether to load the 2,000 test images in place of the 6,000 training images.

    Returns:
        Pairs of a 1x28x28 image with values in [0, 1], and its class from 0 to 9.

    Raises:
        OSError: The installation lacks the sample's file.
    """
    part = "test" if test else "train"
    with np.load(SAMPLE) as stored:
        images, labels = stored[f"x_{part}"], stored[f"y_{part}"]
    return TensorDataset(as_input(torch.from_numpy(images[:, None])), torch.tensor(labels).long())
