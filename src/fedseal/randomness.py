"""Randomness for training, derived from the seed and a label so that there is no state to save.

Secrets never come from here: see expansion.py.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fedseal.devices import accelerator_in_use


def derive_seed(seed: int, *labels: object) -> int:
    return int.from_bytes(hashlib.sha256(repr((seed, *labels)).encode()).digest()[:7])


def generator(seed: int, *labels: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, *labels))


def numpy_generator(seed: int, *labels: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *labels))


@contextmanager
def seeded(seed: int, *labels: object) -> Iterator[None]:
    """Seed the global generators that users' models and data sets draw from, then put them back."""
    value = derive_seed(seed, *labels)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    device_type, accelerator = accelerator_in_use() or ("cpu", None)
    devices = range(accelerator.device_count() if accelerator else 0)
    with torch.random.fork_rng(devices, device_type=device_type):
        torch.default_generator.manual_seed(value)
        if accelerator:  # MPS is one device, and has no manual_seed_all
            (getattr(accelerator, "manual_seed_all", None) or accelerator.manual_seed)(value)
        random.seed(value)
        np.random.seed(value % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
