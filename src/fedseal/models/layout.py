"""What a model is made of, learnt by running it once: head, body, and where marks can live."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedseal.errors import FedsealError, first_line, nearest
from fedseal.models import heads
from fedseal.models.calls import Inputs, describe, takes_labels, tensors_in
from fedseal.models.heads import within as within
from fedseal.models.opacus_hooks import skip_frozen_layers
from fedseal.models.trial import Trial, try_model
from fedseal.models.weights import Shapes as Shapes
from fedseal.models.weights import tensors_of


@dataclass(frozen=True)
class Layout:
    """A model's tensors by name, sorted into the private head, the shared body and the frozen."""

    head_modules: tuple[str, ...]
    head: tuple[str, ...]
    body: tuple[str, ...]
    trained: Shapes
    """Parameters that are not frozen and that reach the output, in the order in which they run."""
    classes: int
    """How many scores the model gives each input, or 0 if it is no classifier."""
    has_batch_norm: bool
    is_random: bool
    """Whether training draws from the global generators, as stochastic depth does."""
    frozen: tuple[str, ...] = ()
    """Tensors that training never changes. They are in neither the head nor the body."""
    has_own_loss: bool = False
    """Whether the model is given `labels`, and returns its `loss`."""
    task_head: tuple[str, ...] = ()
    """Of a default head, the modules that it had before it grew to hold a conclusive mark."""

    @property
    def last_layer(self) -> str:
        """The last to run, which need not be the last declared."""
        return heads.last_layer(self.trained)

    def trained_in(self, part: str) -> Shapes:
        """Of "head", "body" or "all"."""
        names = set({"head": self.head, "body": self.body, "all": self.trained}[part])
        return {name: shape for name, shape in self.trained.items() if name in names}


def refuse_problems(problems: list[str]) -> None:
    if problems:
        raise FedsealError("\n- ".join(["The model cannot be trained as it is:", *problems]))


def find_layout(
    model: nn.Module, example: Inputs, head: Sequence[str] | None, classes: int | None = None
) -> Layout:
    layout, problems = examine(model, example, head, classes)
    refuse_problems(problems)
    assert layout
    return layout


def examine(
    model: nn.Module, example: Inputs, head: Sequence[str] | None, classes: int | None = None
) -> tuple[Layout | None, list[str]]:
    """The layout, if the model runs, and every problem found. The model is left as it was.

    With `classes`, the model must be a classifier of that many.
    """
    first = next(tensors_in(example), None)
    if first is None or first.ndim == 0 or len(first) == 0:
        return None, [
            "The example must be a batch of one input or more: a tensor, a tuple of the model's "
            "arguments, or a dict of its keywords."
        ]
    if unusable := list(unusable_modules(model)):
        return None, unusable
    head = [head] if isinstance(head, str) else head
    problems = list(_static_problems(model, head or ()))
    try:
        trial = try_model(model, example, scores_only=classes is not None)
    except Exception as error:  # the user's code may raise anything
        problems.append(
            f"It fails on a batch of {describe(example)} ({first_line(error)}). "
            "Change the model or the inputs (data.size, data.kind)."
        )
        return None, problems
    problems += _output_problems(trial, classes)
    if not trial.trained:
        problems.append("No parameter that reaches its output can be trained. Unfreeze some.")
        return None, problems
    layout = _layout(model, example, head, trial)
    if layout.head_modules and not layout.trained_in("head"):
        problems.append(
            f"The head {list(layout.head_modules)} is frozen or never runs. Choose another."
        )
    return layout, problems


def _layout(model: nn.Module, example: Inputs, head: Sequence[str] | None, trial: Trial) -> Layout:
    trained, frozen, classes = trial.trained, set(trial.frozen), _classes(trial)
    task_head: list[str] = []
    if head is None:
        task_head = heads.task_head(model, trained)
        head = heads.grown_head(model, trained, task_head)
        trained = heads.with_poolers_first(model, trained)
    modules = heads.with_sharers(model, head)
    names = [name for name in tensors_of(model) if name not in frozen]
    private = tuple(name for name in names if any(within(name, module) for module in modules))
    return Layout(
        modules,
        private,
        tuple(name for name in names if name not in private),
        trained,
        classes,
        any(isinstance(module, _BatchNorm) for module in model.modules()),
        trial.is_random,
        trial.frozen,
        takes_labels(model) and (isinstance(example, Mapping) or not classes),
        tuple(task_head),
    )


def _classes(trial: Trial) -> int:
    shape = trial.scores.shape
    return shape[1] if len(shape) == 2 and shape[0] == trial.count and shape[1] > 1 else 0


def _output_problems(trial: Trial, classes: int | None) -> Iterator[str]:
    if classes is not None and not _classes(trial):
        yield (
            f"It returns shape {tuple(trial.scores.shape)} for {trial.count} inputs. Return one "
            "score a class, as (inputs, classes), also for two classes, or pass your own loss."
        )
    elif classes is not None and _classes(trial) != classes:
        yield (
            f"It has {_classes(trial)} outputs and the data has {classes} classes. "
            f"Give its last layer {classes} outputs."
        )
    if trial.scores.isnan().any() or (classes is not None and trial.scores.isinf().any()):
        yield "It returns NaN or infinite scores before training. Check its weights."


def unusable_modules(model: nn.Module) -> Iterator[str]:
    """The first module that cannot even be copied and traced, of each kind."""
    modules = {f"Its module '{n}'" if n else "The model": m for n, m in model.named_modules()}
    if scripted := [name for name, m in modules.items() if isinstance(m, torch.jit.ScriptModule)]:
        yield f"{scripted[0]} is TorchScript. Pass the nn.Module that it was made from."
    for name, module in modules.items():
        if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
            yield (
                f"{name} ({type(module).__name__}) is lazy and has no shape yet. "
                "Run one batch through the model first."
            )
            break


def _static_problems(model: nn.Module, head: Sequence[str]) -> Iterator[str]:
    stored = model.state_dict(keep_vars=True)
    for name in head:
        if not any(within(tensor, name) for tensor in stored):
            owners = {n.rsplit(".", up)[0] for n in stored for up in range(1, n.count(".") + 1)}
            yield f"The head names '{name}', which is no module with weights. " + nearest(
                name, sorted(owners)
            )
    if extra := [name for name, value in stored.items() if not isinstance(value, Tensor)]:
        yield f"Its state entry {extra[0]} is not a tensor. Keep such state in a buffer."
    types = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if types - {torch.float32, torch.bfloat16}:
        yield "Some parameters are not float32 or bfloat16. Call model.float()."


def set_part(model: nn.Module, layout: Layout, part: str) -> list[nn.Parameter]:
    """Train one part, and freeze the other with its statistics. Returns what is to be trained."""
    skip_frozen_layers(model)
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
