"""Backdoor subnets: a physically narrower copy of a model, cut along Torch-Pruning's groups."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.models.copying import copy_model
from fedseal.models.watching import watching
from fedseal.models.weights import Weights, logits
from fedseal.schemes.sanitizer.moments import Layer, layers_of


@dataclass(frozen=True)
class Units:
    """Neurons, channels or attention heads that stay or go together across several layers."""

    root: str
    count: int
    producers: tuple[str, ...]
    """Layers with one row of weights for each unit; for heads, the qkv layer."""
    is_attention: bool = False

    def rows(self, units: Tensor, width: int) -> Tensor:
        """A producer's rows for these units. A head has rows in each of query, key and value."""
        rows = torch.arange(width)
        return rows.view(3, self.count, -1)[:, units].flatten() if self.is_attention else units

    def change(self, update: Weights) -> Tensor:
        """For each unit, the L1 norm of the change in its weights."""
        total = torch.zeros(self.count)
        for name in self.producers:
            if f"{name}.weight" in update and update[f"{name}.weight"].ndim > 1:
                rows = update[f"{name}.weight"].flatten(1).abs().sum(1).cpu()
                total += rows.view(3, self.count, -1).sum((0, 2)) if self.is_attention else rows
        return total


Selection = dict[Units, Tensor]


def dependency_graph(model: nn.Module, example: Tensor) -> Any:
    import torch_pruning

    model.requires_grad_()  # it traces through autograd
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        return torch_pruning.DependencyGraph().build_dependency(
            model, example, output_transform=logits, verbose=False
        )


def _attentions(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        if all(hasattr(module, part) for part in ("qkv", "proj", "num_heads", "head_dim")):
            yield name, module


def _is_rigid(module: Any) -> bool:
    """Whether a layer needs a channel count that divides evenly."""
    if isinstance(module, nn.Conv2d):
        return module.groups not in (1, module.out_channels)
    return isinstance(module, nn.MultiheadAttention | nn.GroupNorm | nn.RNNBase)


def find_units(model: nn.Module, example: Tensor, output_layer: str) -> list[Units]:
    probe = copy_model(model).eval()
    names = {module: name for name, module in probe.named_modules()}
    attentions = list(_attentions(probe))
    fixed = [probe.get_submodule(output_layer), *(module.qkv for _, module in attentions)]
    graph, found = dependency_graph(probe, example), []
    for group in graph.get_all_groups(ignored_layers=fixed):
        members = [(item.dep.target.module, item.dep.handler, item.idxs) for item in group]
        if not any(_is_rigid(module) for module, _, _ in members):
            count = len(group[0].idxs)
            producers = dict.fromkeys(
                names[module]
                for module, handler, _ in members
                if module in names
                and graph.is_out_channel_pruning_fn(handler)
                and getattr(module, "weight", None) is not None
                and len(module.weight) == count
            )
            found.append(Units(names[members[0][0]], count, tuple(producers)))
    return found + [Units(name, m.num_heads, (f"{name}.qkv",), True) for name, m in attentions]


def select(units: list[Units], update: Weights, share: float, least: int) -> Selection:
    """The units of each layer that changed most."""
    selection = {}
    for group in units:
        count = max(round(share * group.count), 1 if group.is_attention else least)
        selection[group] = group.change(update).topk(min(count, group.count)).indices.sort().values
    return selection


def narrow(model: nn.Module, selection: Selection, example: Tensor) -> nn.Module:
    """A copy of the model with only the selected units."""
    import torch_pruning

    subnet = copy_model(model).eval()
    graph = dependency_graph(subnet, example)
    for group, selected in selection.items():
        dropped = sorted(set(range(group.count)) - set(selected.tolist()))
        module: Any = subnet.get_submodule(group.root)
        if dropped and group.is_attention:
            rows = group.rows(torch.tensor(dropped), module.qkv.out_features).tolist()
            torch_pruning.prune_linear_out_channels(module.qkv, rows)
            torch_pruning.prune_linear_in_channels(module.proj, rows[: len(rows) // 3])
            module.num_heads, module.attn_dim = len(selected), len(selected) * module.head_dim
        elif dropped:
            cut = graph.get_pruner_of_module(module).prune_out_channels
            graph.get_pruning_group(module, cut, dropped).prune()
    return subnet.requires_grad_(False)


def _channel_means(layer: nn.Module, output: Tensor) -> Tensor:
    channels_last = output.movedim(1, -1) if isinstance(layer, nn.Conv2d) else output
    return channels_last.flatten(0, -2).mean(0)


@torch.no_grad()
def fold_means(subnet: nn.Module, model: nn.Module, selection: Selection, images: Tensor) -> None:
    """Stand in for dropped units with their mean on clean images, through the next layers' biases.

    Each selected unit gets the bias with which its mean input is what it was in the whole model.
    """
    groups = {name: group for group in selection for name in group.producers}
    means: dict[nn.Module, Tensor] = {}

    def remember(layer: nn.Module, _: Any, output: Tensor) -> None:
        means.setdefault(layer, _channel_means(layer, output))

    def correct(layer: Any, _: Any, output: Tensor) -> Tensor:
        wanted = means.pop(layer, None)
        if wanted is None or wanted.shape != layer.weight.shape[:1]:
            return output
        lack = wanted - _channel_means(layer, output)
        layer.bias = nn.Parameter(lack if layer.bias is None else layer.bias + lack, False)
        return output + (lack[:, None, None] if isinstance(layer, nn.Conv2d) else lack)

    whole = {name: m for name, m in model.named_modules() if isinstance(m, Layer)}
    with watching(whole.values(), remember):
        model.eval()(images)
    for name, layer in whole.items():
        if layer in means:
            mean, group = means.pop(layer), groups.get(name)
            rows = group.rows(selection[group], len(mean)) if group else slice(None)
            means[subnet.get_submodule(name)] = mean[rows]
    with watching(layers_of(subnet), correct):
        subnet(images)


def zeroed(weights: Weights, selection: Selection) -> Weights:
    """The weights with the selected units switched off."""
    weights = dict(weights)
    for group, units in selection.items():
        for name in (f"{layer}.{part}" for layer in group.producers for part in ("weight", "bias")):
            if name in weights:
                rows = group.rows(units, len(weights[name])).to(weights[name].device)
                weights[name] = weights[name].index_fill(0, rows, 0)
    return weights
