"""Cutting a model where its head begins, so that a frozen body's features are computed once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fedseal.models.calls import Inputs, call, same_outputs, tensors_in
from fedseal.models.layout import Layout, within
from fedseal.models.weights import logits


@dataclass(frozen=True)
class Cut:
    """A model in two parts. Both use its own modules, so they follow its weights and modes."""

    front: Callable[[Inputs], tuple[Tensor, ...]]
    back: Callable[..., Any]
    is_whole: bool = False
    """Whether `back` returns all that the model does, and not only its scores."""


@torch.no_grad()
def find_cut(model: nn.Module, layout: Layout, example: Inputs, whole: bool = False) -> Cut | None:
    """None when the head runs first, or when no cut gives the model's scores or `whole` output."""
    if not (layout.head and layout.body):
        return None
    expected, count = call(model.eval(), example), len(next(tensors_in(example)))
    attempts = [_at_last_module]
    if isinstance(example, Tensor):
        attempts.append(_through_graph)
    for attempt in attempts:
        try:
            cut = attempt(model, layout)
            features = cut.front(example)
            found = cut.back(*features)
            is_whole = same_outputs(found, expected, 1e-5)
            suffices = is_whole or (
                not whole and same_outputs(logits(found), logits(expected), 1e-5)
            )
            if suffices and all(len(feature) == count for feature in features):
                return replace(cut, is_whole=is_whole)
        except Exception:  # tracing fails in as many ways as there are models
            continue
    return None


def _at_last_module(model: nn.Module, layout: Layout) -> Cut:
    (head,) = map(model.get_submodule, layout.head_modules)

    def front(inputs: Inputs) -> tuple[Tensor, ...]:
        calls: list[tuple[Tensor, ...]] = []
        with head.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
            call(model, inputs)
        (only_call,) = calls
        return only_call

    return Cut(front, head)


class _Outer(nn.Module):
    """Makes the model a child, so that tracing passes through its hooks too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Any:
        return self.model(inputs)


def _through_graph(model: nn.Module, layout: Layout) -> Cut:
    heads = [f"model.{name}" for name in layout.head_modules]

    class Tracer(fx.Tracer):
        def is_leaf_module(self, module: nn.Module, name: str) -> bool:
            return name in heads or super().is_leaf_module(module, name)

    outer = _Outer(model)
    graph = Tracer().trace(outer)
    late: dict[fx.Node, None] = {}
    for node in graph.nodes:
        is_head = node.op in ("call_module", "get_attr") and any(
            within(str(node.target), head) or within(head, str(node.target)) for head in heads
        )
        if is_head or any(source in late for source in node.all_input_nodes):
            late[node] = None
    sources = {source: None for node in late for source in node.all_input_nodes}
    features = [node for node in sources if node not in late and node.op != "get_attr"]
    early = [node for node in graph.nodes if node not in late]
    if not any(node.op == "call_module" for node in early):
        raise ValueError("nothing runs before the head")

    front, back = fx.Graph(), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in early:
        copies[node] = front.node_copy(node, copies.__getitem__)
    front.output(tuple(copies[node] for node in features))
    copies = {node: back.placeholder(node.name) for node in features}
    for node in graph.nodes:
        if node in late or node.op == "get_attr":
            copies[node] = back.node_copy(node, copies.__getitem__)
    return Cut(fx.GraphModule(outer, front), fx.GraphModule(outer, back))
