"""What differs from one device to another. Each is asked what it can do, and not its name."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from fedseal.default_device import users_default_device
from fedseal.errors import FedsealError


def choose_device(name: str, of_model: torch.device | None = None) -> str:
    """The device of a run. Unless `name` rules it out, a model stays where the user has put it."""
    for chosen in (of_model, users_default_device()):
        if chosen and chosen.type not in ("cpu", "meta") and name in ("auto", chosen.type):
            return str(chosen)
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        float(torch.ones(1, device=name))
    except (RuntimeError, AssertionError, ImportError):
        raise FedsealError(
            f"device = '{name}' is not available here. Use 'auto' or 'cpu'; PyTorch sees "
            f"{torch.cuda.device_count()} CUDA devices."
        ) from None
    return name


def accelerator_in_use() -> tuple[str, ModuleType] | None:
    """Its type and its module, such as `torch.cuda`. Asking does not start CUDA."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    module = torch.get_device_module(accelerator.type)
    is_started = getattr(module, "is_initialized", module.is_available)  # MPS needs no start
    return (accelerator.type, module) if is_started() else None


def free_memory(device: torch.device) -> int | None:
    """In bytes. None for the CPU and for MPS, which have no memory of their own."""
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] if hasattr(module, "mem_get_info") else None


def name_of(device: torch.device) -> str:
    module = torch.get_device_module(device)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else device.type


def wait_for(device: torch.device) -> None:
    """Returns when the device has done what it was given, as reading any value from it does."""
    torch.zeros((), device=device).item()


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Unlike `cudnn.flags`, it does not read the TF32 settings, which may raise."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled
