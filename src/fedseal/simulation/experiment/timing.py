"""Seconds and memory. They have their own file, so that the others are the same on every rerun."""

import os
import platform
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fedseal.devices import name_of, wait_for
from fedseal.storage import read_json, write_json


def peak_memory_mb() -> float | None:
    """The most that this process has held."""
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


class Timing:
    def __init__(self, path: Path, device: torch.device) -> None:
        self._path, self._device = path, device
        self._rounds: list[dict[str, float]] = []
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def of(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        wait_for(self._device)
        self._seconds[stage] += time.perf_counter() - start

    def close_round(self) -> None:
        self._rounds.append({stage: self._seconds.pop(stage) for stage in ("round", "server")})

    def resume(self, rounds: int) -> None:
        if self._path.exists():
            self._rounds = read_json(self._path, "timing file")["rounds"][:rounds]

    def save(self, engine: str) -> None:
        processor = f"{torch.get_num_threads()} of {os.cpu_count()} {platform.machine()} cores"
        write_json(
            self._path,
            {
                "engine": engine,
                "hardware": processor if self._device.type == "cpu" else name_of(self._device),
                "peak_memory_mb": peak_memory_mb(),
                "finish": self._seconds["finish"],
                "rounds": self._rounds,
            },
        )
