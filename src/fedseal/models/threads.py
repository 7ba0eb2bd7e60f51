"""How many cores the calling thread's tensor operations may use."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def using_cores(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count != before:  # setting it also empties PyTorch's caches
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)
