"""Permuting and rescaling units, which changes every weight and nothing that the model does."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.attacks.context import Attack, AttackContext, AttackedModel
from fedseal.models.weights import device_of, load_weights, predict, weights_of
from fedseal.schemes.sanitizer.subnet import dependency_graph


def disguised(model: nn.Module, example: Tensor, last_layer: str, most_scale: float) -> nn.Module:
    model = copy.deepcopy(model).eval()
    example = example.to(device_of(model))
    expected, graph = predict(model, [example]), dependency_graph(model, example)
    for group in graph.get_all_groups(ignored_layers=[model.get_submodule(last_layer)]):
        members = [
            (i.dep.target.module, graph.is_out_channel_pruning_fn(i.dep.handler)) for i in group
        ]
        count, before = len(group[0].idxs), weights_of(model)
        order = torch.randperm(count)
        # Only ReLU and its kin let a scale pass; around anything else, permute alone.
        for scale in (most_scale ** (2 * torch.rand(count) - 1), torch.ones(count)):
            _transform(members, order, scale.to(example.device))
            if torch.allclose(predict(model, [example]), expected, rtol=1e-3, atol=1e-3):
                break
            load_weights(model, before)
    return model


@torch.no_grad()
def _transform(members: list[tuple[Any, bool]], order: Tensor, scale: Tensor) -> None:
    layers = [(m, makes) for m, makes in members if isinstance(getattr(m, "weight", None), Tensor)]
    is_normalised = any(module.weight.ndim == 1 for module, _ in layers)
    for module, makes in layers:
        if makes and len(module.weight) == len(order):
            for name in ("weight", "bias", "running_mean", "running_var"):
                if (tensor := getattr(module, name, None)) is not None:
                    tensor.copy_(tensor[order])
                    if "running" not in name and is_normalised == (module.weight.ndim == 1):
                        tensor.movedim(0, -1).mul_(scale)
        elif not makes and module.weight.ndim > 1 and module.weight.shape[1] % len(order) == 0:
            columns = module.weight.reshape(len(module.weight), len(order), -1)
            module.weight.copy_((columns[:, order] / scale[:, None]).view_as(module.weight))


def disguise(context: AttackContext, most_scale: float) -> AttackedModel:
    recipe = context.recipe
    return AttackedModel(
        disguised(context.model, recipe.example, recipe.layout.last_layer, most_scale)
    )


def _takes_floats(context: AttackContext) -> bool:
    return context.recipe.example.is_floating_point()


ATTACKS = [Attack("permutation", "largest rescaling", (1, 10), disguise, _takes_floats)]
