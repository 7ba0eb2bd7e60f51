"""From a model's name to the model."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.default_device import keeping_default_device
from fedseal.errors import FedsealError, first_line, nearest
from fedseal.models.architectures import CNN, MLP, MobileNetV3, ResNet18, Tabular, ViT
from fedseal.settings import Settings

BUILT_IN: dict[str, Any] = {
    "cnn": CNN,
    "mlp": MLP,
    "resnet18": ResNet18,
    "mobilenet-v3": MobileNetV3,
    "vit": ViT,
    "tabular": Tabular,
}


class Blueprint(Settings):
    """Enough to build a model again. Model files carry one, but only a built-in name is obeyed."""

    name: str
    shape: tuple[int, ...]
    classes: int
    width: int | None = None

    def build(self, pretrained: bool = False) -> nn.Module:
        if self.name not in BUILT_IN and ":" not in self.name:
            raise FedsealError(
                f"Unknown model '{self.name}'. {nearest(self.name, BUILT_IN)} "
                "Your own is named as file.py:build, package.module:build or timm:NAME."
            )
        takes_images = self.name in BUILT_IN and self.name not in ("mlp", "tabular")
        if takes_images and len(self.shape) != 3:
            raise FedsealError(
                f"The model {self.name} takes images, and the inputs have shape {self.shape}. "
                "Choose mlp, tabular or your own model."
            )
        try:
            model = self._construct(pretrained)
        except FedsealError:
            raise
        except Exception as error:  # the user's code may raise anything
            inputs = f" for inputs of shape {self.shape}" if self.shape else ""
            raise FedsealError(
                f"Building the model {self.name}{inputs} failed ({first_line(error)})."
            ) from error
        if not isinstance(model, nn.Module):
            raise FedsealError(f"{self.name} must return an nn.Module, not {type(model).__name__}.")
        return model

    def _construct(self, pretrained: bool) -> Any:
        if self.name in BUILT_IN:
            width = {"width": self.width} if self.width else {}
            return BUILT_IN[self.name](self.shape, self.classes, **width)
        if not self.name.startswith("timm:"):
            return import_named(self.name)()
        if importlib.util.find_spec("timm") is None:
            raise FedsealError(f"{self.name} needs timm: install fedseal with its [timm] extra.")
        import timm

        name = self.name.removeprefix("timm:")
        options: dict[str, Any] = {"num_classes": self.classes, "in_chans": self.shape[0]}
        if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = self.shape[1:]
        return timm.create_model(name, pretrained, **options)


def names_code(name: str) -> bool:
    """Whether a model's name is file.py:build or package.module:build."""
    return ":" in name.removeprefix("timm:")


@keeping_default_device()
def import_named(name: str) -> Any:
    """The object that the user named as file.py:object or package.module:object."""
    where, _, attribute = name.rpartition(":")
    if where.endswith(".py"):
        path = Path(where).resolve()
        spec = importlib.util.spec_from_file_location(f"fedseal_user_{path.stem}", path)
        if not (path.is_file() and spec and spec.loader):
            raise FedsealError(f"{name}: the file {path} does not exist.")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(path.parent))  # so that it can import its neighbours
        try:
            spec.loader.exec_module(module)
        finally:
            sys.path.remove(str(path.parent))
    else:
        module = importlib.import_module(where)
    if not hasattr(module, attribute):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise FedsealError(f"{where} defines no '{attribute}'. {nearest(attribute, public)}")
    return getattr(module, attribute)


class Normalisation(Settings):
    """A mean and a deviation for each channel. It is a hook, so the weights stay as they are."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, images: Tensor) -> Tensor:
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (images - mean.to(images.device)) / std.to(images.device)

    def attach(self, model: nn.Module, device: str | torch.device) -> None:
        mean, std = (torch.tensor(v, device=device).view(-1, 1, 1) for v in (self.mean, self.std))
        model.register_forward_pre_hook(lambda _, inputs: (inputs[0] - mean) / std)
