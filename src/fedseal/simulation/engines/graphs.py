"""Recording a training step as a CUDA graph, which launches all its kernels at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedseal.errors import FedsealError, first_line
from fedseal.randomness import seeded

Step = Callable[[Tensor, Tensor, Tensor], None]
"""Takes inputs and labels, as (client, example, ...), and which clients the step counts for."""


class GraphRecorder:
    """Records steps on one device. They never run together, so they share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Without a stream of our own, PyTorch captures on the device that was first to capture.
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, step: Step, inputs: Tensor, labels: Tensor, active: Tensor) -> Step:
        slots = inputs.clone(), labels.clone(), torch.zeros_like(active)  # warming up moves nobody
        with torch.cuda.device(self._device):
            graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            self._stream.wait_stream(usual)
            try:
                # This restores the stream, which `graph` does not when a capture fails.
                with torch.cuda.stream(self._stream):
                    with seeded(0, "warm up"):
                        for _ in range(3):
                            step(*slots)
                    with torch.cuda.graph(graph, self._pool, self._stream):
                        step(*slots)
            except RuntimeError as error:
                # A failed capture can leave the device's random generator unusable.
                raise FedsealError(
                    f"A step could not be recorded as a CUDA graph ({first_line(error)}). "
                    "Resume with engine = 'batched'."
                ) from error
            usual.wait_stream(self._stream)

        def replay(*values: Tensor) -> None:
            with torch.cuda.device(self._device):
                for slot, value in zip(slots, values):
                    slot.copy_(value)
                graph.replay()

        return replay
