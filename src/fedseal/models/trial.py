"""Running a copy of a model on one batch, to see which tensors it trains and which it changes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from fedseal.devices import without_cudnn
from fedseal.models.calls import Inputs, call, map_tensors, placer, tensors_in
from fedseal.models.copying import copy_model
from fedseal.models.dropout import give_dropout_a_generator
from fedseal.models.weights import Shapes, device_of, logits, tensors_of
from fedseal.randomness import seeded


@dataclass(frozen=True)
class Trial:
    """What one pass in evaluation mode and one in training mode showed."""

    scores: Tensor
    """The main output."""
    count: int
    """How many inputs the batch had."""
    trained: Shapes
    frozen: tuple[str, ...]
    is_random: bool


def try_model(model: nn.Module, example: Inputs, scores_only: bool) -> Trial:
    """With `scores_only`, a parameter that only other outputs use does not count as trained."""
    probe, device = copy_model(model), device_of(model)
    give_dropout_a_generator(probe)
    inputs = placer(model)(_two_or_more(example))
    with seeded(0, "examine"), torch.enable_grad():
        scores, trained = _trace(probe.eval(), inputs, scores_only)
        before = random_state(device)
        call(probe.train(), inputs)
        is_random = before != random_state(device)
        if not trained:  # it may return decisions when evaluated, and scores only in training
            trained = _trace(probe, inputs, scores_only)[1]
    count = len(next(tensors_in(inputs)))
    return Trial(scores, count, trained, _frozen(model, probe), is_random)


def random_state(device: torch.device) -> bytes:
    """A model on a GPU may draw from the CPU's generator too."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return torch.cat(states).numpy().tobytes()


def _two_or_more(example: Inputs) -> Inputs:
    """BatchNorm needs two inputs. Of several tensors, not all need have the batch's axis."""
    if isinstance(example, Tensor):
        return example[[0, -1]]
    if all(tensor.shape[:1] == (1,) for tensor in tensors_in(example)):
        return map_tensors(lambda tensor: tensor[[0, 0]], example)
    return example


class _UseRecorder(TorchFunctionMode):
    """Notes parameters as they are used, which catches functional calls that hooks miss."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names = names
        self.order: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result[0] if type(result) is tuple and result else result, Tensor):
            for argument in (*args, *(kwargs or {}).values()):
                items = argument if isinstance(argument, list | tuple) else [argument]
                self.order += [self.names[id(item)] for item in items if id(item) in self.names]
        return result


def _trace(model: nn.Module, inputs: Inputs, scores_only: bool) -> tuple[Tensor, Shapes]:
    parameters = {name: p for name, p in tensors_of(model).items() if p.requires_grad}
    recorder = _UseRecorder({id(parameter): name for name, parameter in parameters.items()})
    # cuDNN cannot differentiate a recurrent layer in evaluation mode.
    with without_cudnn(), recorder:
        output = call(model, inputs)
    scores = logits(output)
    main = _leaves([scores])
    reached = main if scores_only else _leaves(list(tensors_in(output)))
    last_use = {name: at for at, name in enumerate(recorder.order)}
    names = [name for name, parameter in parameters.items() if id(parameter) in reached]
    # Layers of other outputs come first, so that the last layer is the main output's.
    names.sort(key=lambda name: (id(parameters[name]) in main, last_use.get(name, -1)))
    return scores.detach(), {name: tuple(parameters[name].shape) for name in names}


def _leaves(outputs: list[Tensor]) -> set[int]:
    """The ids of the tensors that a backward pass from these outputs would reach."""
    waiting, seen = [output.grad_fn for output in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _frozen(model: nn.Module, after_training: nn.Module) -> tuple[str, ...]:
    """Frozen parameters and the buffers beside them, unless a training pass changed them."""
    after = tensors_of(after_training)
    return tuple(
        name
        for name, tensor in tensors_of(model).items()
        if not tensor.requires_grad
        and (isinstance(tensor, nn.Parameter) or _is_in_frozen_module(model, name))
        and torch.equal(tensor, after[name])
    )


def _is_in_frozen_module(model: nn.Module, buffer: str) -> bool:
    """Judged by the nearest module that has parameters, short of the model itself."""
    modules = dict(model.named_modules(remove_duplicate=False))
    path = buffer.rpartition(".")[0]
    while path in modules and path and not isinstance(modules[path], _NormBase):
        if parameters := list(modules[path].parameters()):
            return not all(parameter.requires_grad for parameter in parameters)
        path = path.rpartition(".")[0]
    return False
