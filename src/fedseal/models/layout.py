"""What a model is made of, learnt by running it once: head, body, and where marks can live."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from fedseal.errors import FedsealError, first_line, nearest
from fedseal.models.dropout import give_dropout_a_generator
from fedseal.models.weights import device_of, logits, tensors_of
from fedseal.randomness import seeded

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layout:
    head_modules: tuple[str, ...]
    head: tuple[str, ...]
    body: tuple[str, ...]
    trained: Shapes
    """Parameters that are not frozen and that reach the output, in the order in which they run."""
    classes: int
    has_batch_norm: bool
    is_random: bool
    """Whether training draws from the global generators, as stochastic depth does."""

    @property
    def last_layer(self) -> str:
        """The last to run, which need not be the last declared."""
        return _last_layer(self.trained)[0]

    def trained_in(self, part: str) -> Shapes:
        """Of "head", "body" or "all"."""
        names = {"head": self.head, "body": self.body, "all": self.trained}[part]
        return {name: shape for name, shape in self.trained.items() if name in names}


def within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")


def refuse_problems(problems: list[str]) -> None:
    if problems:
        raise FedsealError("\n- ".join(["The model cannot be trained as it is:", *problems]))


def find_layout(
    model: nn.Module, example: Tensor, head: Sequence[str] | None, classes: int | None = None
) -> Layout:
    layout, problems = examine(model, example, head, classes)
    refuse_problems(problems)
    assert layout
    return layout


def examine(
    model: nn.Module, example: Tensor, head: Sequence[str] | None, classes: int | None
) -> tuple[Layout | None, list[str]]:
    """The layout, if the model runs, and every problem found. The model is left as it was."""
    if not isinstance(example, Tensor) or example.ndim == 0 or len(example) == 0:
        return None, ["The example must be a batch of inputs: one tensor, with one input or more."]
    head = [head] if isinstance(head, str) else head
    problems = list(_static_problems(model, head or ()))
    try:
        probe = copy.deepcopy(model)
        give_dropout_a_generator(probe)
        inputs = example[[0, -1]].to(device_of(model))
        with seeded(0, "examine"), torch.enable_grad():
            scores, trained = _trace(probe.eval(), inputs)
            before = _random_state(inputs.device)
            probe.train()(inputs)
            is_random = not torch.equal(before, _random_state(inputs.device))
    except Exception as error:  # the user's code may raise anything
        problems.append(
            f"It fails on a batch of {str(example.dtype).removeprefix('torch.')} inputs of shape "
            f"{tuple(example.shape[1:])} ({first_line(error)}). It must take one such tensor and "
            "return class scores: change the model or the inputs (data.size, data.kind)."
        )
        return None, problems
    if scores.ndim != 2 or len(scores) != 2 or scores.shape[1] < 2:
        problems.append(
            f"It returns shape {tuple(scores.shape)} for 2 inputs. Return one score a class, "
            "as (inputs, classes), also for two classes."
        )
    elif classes is not None and scores.shape[1] != classes:
        problems.append(
            f"It has {scores.shape[1]} outputs and the data has {classes} classes. "
            f"Give its last layer {classes} outputs."
        )
    if not scores.isfinite().all():
        problems.append("It returns NaN or infinite scores before training. Check its weights.")
    if not trained:
        problems.append("No parameter that reaches its output can be trained. Unfreeze some.")
        return None, problems
    modules = _with_sharers(model, _last_layer(trained) if head is None else head)
    names = tensors_of(model)
    private = tuple(name for name in names if any(within(name, module) for module in modules))
    if private and not trained.keys() & set(private):
        problems.append(f"The head {list(modules)} is frozen or never runs. Choose another.")
    body = tuple(name for name in names if name not in private)
    has_batch_norm = any(isinstance(module, _BatchNorm) for module in model.modules())
    outputs = scores.shape[-1] if scores.ndim else 0
    return Layout(modules, private, body, trained, outputs, has_batch_norm, is_random), problems


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _static_problems(model: nn.Module, head: Sequence[str]) -> Iterator[str]:
    stored = model.state_dict(keep_vars=True)
    owners = [
        module
        for module, _ in model.named_modules(remove_duplicate=False)
        if any(within(name, module) for name in stored)
    ]
    for name in head:
        if name not in owners and name not in stored:
            yield f"The head names '{name}', which is no module with weights. " + nearest(
                name, filter(None, owners)
            )
    if lazy := [name for name, value in stored.items() if nn.parameter.is_lazy(value)]:
        yield f"{lazy[0]} is lazy and has no shape yet. Run one batch through the model first."
    if extra := [name for name, value in stored.items() if not isinstance(value, Tensor)]:
        yield f"Its state entry {extra[0]} is not a tensor. Keep such state in a buffer."
    if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        yield "Some parameters are not float32. Call model.float(); for speed set precision."


class _UseRecorder(TorchFunctionMode):
    """Notes parameters as they are used, which catches functional calls that hooks miss."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names = names
        self.order: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(logits(result) if type(result) is tuple and result else result, Tensor):
            for argument in (*args, *(kwargs or {}).values()):
                items = argument if isinstance(argument, list | tuple) else [argument]
                self.order += [self.names[id(item)] for item in items if id(item) in self.names]
        return result


def _trace(model: nn.Module, inputs: Tensor) -> tuple[Tensor, Shapes]:
    parameters = {name: p for name, p in tensors_of(model).items() if p.requires_grad}
    recorder = _UseRecorder({id(parameter): name for name, parameter in parameters.items()})
    # cuDNN cannot differentiate a recurrent layer in evaluation mode.
    with torch.backends.cudnn.flags(enabled=False), recorder:
        scores = logits(model(inputs))
    if not scores.requires_grad:
        return scores, {}
    gradients = torch.autograd.grad(scores.sum(), list(parameters.values()), allow_unused=True)
    reached = [name for name, gradient in zip(parameters, gradients) if gradient is not None]
    last_use = {name: at for at, name in enumerate(recorder.order)}
    reached.sort(key=lambda name: last_use.get(name, -1))
    return scores.detach(), {name: tuple(parameters[name].shape) for name in reached}


def _last_layer(trained: Shapes) -> list[str]:
    last = ([name for name, shape in trained.items() if len(shape) > 1] or list(trained))[-1]
    return [last.partition(".parametrizations.")[0].rpartition(".")[0] or last]


def _with_sharers(model: nn.Module, head: Sequence[str]) -> tuple[str, ...]:
    """A tensor that the head shares with another module is private there too."""
    stored = model.state_dict(keep_vars=True)
    named = {name for name in stored if any(within(name, module) for module in head)}
    private = {id(stored[name]) for name in named}
    sharers = [name for name in stored if name not in named and id(stored[name]) in private]
    return tuple(dict.fromkeys([*head, *sharers]))


def set_part(model: nn.Module, layout: Layout, part: str) -> list[nn.Parameter]:
    """Train one part, and freeze the other with its statistics. Returns what is to be trained."""
    model.train(part != "head")
    if part != "all":
        for name, module in model.named_modules():
            if name in layout.head_modules:
                module.train(part == "head")
    trained = layout.trained_in(part)
    tensors = tensors_of(model)
    for name in layout.trained:
        tensors[name].requires_grad_(name in trained)
    return [parameter for name, parameter in model.named_parameters() if name in trained]
