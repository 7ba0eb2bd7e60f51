"""Keeps `torch.set_default_device` from changing where fedseal makes its own tensors.

fedseal makes them on the CPU, and moves them to the user's model. The user's code, such as a
forward() or a loss, may rely on their default, and so it stays in force there.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

Job = TypeVar("Job", bound=Callable[..., Any])
_CPU = torch.device("cpu")
_CONVERSIONS = (torch.tensor, torch.as_tensor, torch.asarray)
_users_default: ContextVar[torch.device] = ContextVar("users_default", default=_CPU)


def ignores_default_device(job: Job) -> Job:
    """For each public function that makes tensors, or for a class and its public methods."""
    if isinstance(job, type):
        for name, member in list(vars(job).items()):
            if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
                setattr(job, name, ignores_default_device(member))
        return cast(Job, job)

    @functools.wraps(job)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        default = torch.get_default_device()
        if default == _CPU:  # a mode would slow every operation
            return job(*arguments, **keywords)
        token = _users_default.set(default)
        try:
            with _OwnTensorsOnCpu():
                return job(*arguments, **keywords)
        finally:
            _users_default.reset(token)

    return cast(Job, wrapped)


def users_default_device() -> torch.device:
    """What the default was when the job began."""
    return _users_default.get()


@contextmanager
def keeping_default_device() -> Iterator[None]:
    """For importing a user's file. A job that began without a default cannot take one on."""
    had_none = users_default_device() == torch.get_default_device() == _CPU
    try:
        yield
    finally:
        if had_none and torch.get_default_device() != _CPU:
            torch.set_default_device(None)


class _OwnTensorsOnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _device_constructors() and kwargs.get("device") is None and _fedseal_calls():
            converts_tensor = func in _CONVERSIONS and args and isinstance(args[0], torch.Tensor)
            kwargs["device"] = args[0].device if converts_tensor else _CPU
        return func(*args, **kwargs)


def _fedseal_calls() -> bool:
    """Whether the nearest caller outside PyTorch and its modes is fedseal."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "torch" and frame.f_code.co_name != "__torch_function__":
            return package == "fedseal"
        frame = frame.f_back
    return False
