"""Disguises, which change every weight or name of a model and nothing that it does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.errors import FedsealError
from fedseal.models.calls import Inputs, call, placer, same_outputs
from fedseal.models.copying import copy_model
from fedseal.models.weights import device_of, load_weights, logits, predict, weights_of
from fedseal.schemes.sanitizer.subnet import dependency_graph
from fedseal.simulation.attacks.context import Attack, AttackContext, AttackedModel
from fedseal.simulation.attacks.disguise_transformers import Transformer

_MEASURE = "largest rescaling"


def disguised(model: nn.Module, example: Tensor, last_layer: str, most_scale: float) -> nn.Module:
    """A copy whose neurons and channels are permuted, and rescaled by up to `most_scale`."""
    model = copy_model(model).eval()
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


class Renamed(nn.Module):
    """The same model, which stores its tensors in another order under meaningless names."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._order = torch.randperm(len(model.state_dict())).tolist()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        tensors = list(self.model.state_dict(*args, **kwargs).values())
        return {f"tensor_{number}": tensors[at] for number, at in enumerate(self._order)}


Change = Callable[[Transformer, float], None]


@torch.no_grad()
def disguised_transformer(
    model: nn.Module, example: Inputs, change: Change, most_scale: float
) -> nn.Module:
    """A changed copy. Raises `FedsealError` if the change does not suit this kind of model."""
    model, example = copy_model(model).eval(), placer(model)(example)
    expected = call(model, example)
    change(Transformer(model), most_scale)
    if not same_outputs(logits(call(model, example)), logits(expected), 0.01):
        raise FedsealError("This disguise would change the model's answers.")
    return model


def _permute_blocks(transformer: Transformer, most_scale: float) -> None:
    transformer.permute_heads(most_scale)
    transformer.permute_units(most_scale)


TRANSFORMER_DISGUISES: dict[str, tuple[Change, tuple[float, ...]]] = {
    "permuted heads": (_permute_blocks, (1, 10)),
    "mixed heads": (Transformer.mix_heads, (1, 3)),
    "permuted stream": (lambda transformer, _: transformer.permute_stream(), (1,)),
    "rotated stream": (lambda transformer, _: transformer.rotate_stream(), (1,)),
}


def disguise(context: AttackContext, most_scale: float) -> AttackedModel:
    recipe = context.recipe
    return AttackedModel(
        disguised(context.model, recipe.example, recipe.layout.last_layer, most_scale)
    )


def _rename(context: AttackContext, most_scale: float) -> AttackedModel:
    model = disguise(context, most_scale).model if _takes_floats(context) else context.model
    return AttackedModel(Renamed(model))


def _takes_floats(context: AttackContext) -> bool:
    example = context.recipe.example
    return isinstance(example, Tensor) and example.is_floating_point()


def _on_transformers(name: str, change: Change, strengths: tuple[float, ...]) -> Attack:
    def run(context: AttackContext, most_scale: float) -> AttackedModel:
        example = context.recipe.example
        return AttackedModel(disguised_transformer(context.model, example, change, most_scale))

    def applies(context: AttackContext) -> bool:
        try:
            run(context, max(strengths))
        except (
            FedsealError,
            RuntimeError,
            ValueError,
            IndexError,
        ):  # its layers are laid out otherwise
            return False
        return True

    return Attack(name, _MEASURE, strengths, run, applies)


ATTACKS = [
    Attack("permutation", _MEASURE, (1, 10), disguise, _takes_floats),
    Attack("renaming", _MEASURE, (10,), _rename),
    *(_on_transformers(name, *disguise) for name, disguise in TRANSFORMER_DISGUISES.items()),
]
