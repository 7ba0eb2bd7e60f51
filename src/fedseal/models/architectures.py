"""The built-in networks. Those for images take them in [0, 1], and normalise them themselves."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _centred(images: Tensor) -> Tensor:
    return (images - 0.4) * 3.5


class CNN(nn.Module):
    """RobWE's network: two blocks of 5x5 conv, BatchNorm and pooling, then three linear layers."""

    def __init__(self, shape: tuple[int, ...], classes: int, width: int = 64) -> None:
        super().__init__()
        channels, *sides = shape
        self.conv1 = nn.Conv2d(channels, width, 5)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 5)
        self.bn2 = nn.BatchNorm2d(width)
        self.fc1 = nn.Linear(width * math.prod(((side - 4) // 2 - 4) // 2 for side in sides), 128)
        self.fc2 = nn.Linear(128, 64)
        self.fc3 = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(F.max_pool2d(self.bn1(self.conv1(_centred(x))), 2))
        x = F.relu(F.max_pool2d(self.bn2(self.conv2(x)), 2))
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.flatten(1))))))


class MLP(nn.Module):
    """Sanitizer's network: five hidden layers, each half as wide as the one before."""

    def __init__(self, shape: tuple[int, ...], classes: int, width: int = 1024) -> None:
        super().__init__()
        self.takes_images = len(shape) == 3
        sizes = [math.prod(shape), *(max(width >> depth, 32) for depth in range(5)), classes]
        self.fc1, self.fc2, self.fc3, self.fc4, self.fc5, self.fc6 = (
            nn.Linear(fan_in, fan_out) for fan_in, fan_out in pairwise(sizes)
        )
        # PyTorch's default scale lets the signal fade over six layers, and training stalls.
        for layer in (self.fc2, self.fc3, self.fc4, self.fc5):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        x = (_centred(x) if self.takes_images else x.float()).flatten(1)
        for layer in (self.fc1, self.fc2, self.fc3, self.fc4, self.fc5):
            x = F.relu(layer(x))
        return self.fc6(x)


class Tabular(nn.Module):
    """Two hidden layers for standardised columns.

    The second is wide, so that the last layer holds a mark without harm even with one output.
    """

    def __init__(self, shape: tuple[int, ...], classes: int, width: int = 128) -> None:
        super().__init__()
        self.fc1 = nn.Linear(math.prod(shape), width)
        self.fc2 = nn.Linear(width, 4 * width)
        self.fc3 = nn.Linear(4 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.flatten(1).float())))))


class _Block(nn.Module):
    def __init__(self, fan_in: int, fan_out: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(fan_in, fan_out, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(fan_out)
        self.conv2 = nn.Conv2d(fan_out, fan_out, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(fan_out)
        self.shortcut = nn.Sequential()
        if stride != 1:
            self.shortcut.append(nn.Conv2d(fan_in, fan_out, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(fan_out))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.shortcut(x))


class ResNet18(nn.Module):
    """ResNet-18 for small images: a 3x3 stem and no pooling before the first stage."""

    def __init__(self, shape: tuple[int, ...], classes: int, width: int = 64) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(shape[0], width, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        widths = [width, width, 2 * width, 4 * width, 8 * width]
        self.stages = nn.Sequential()
        for fan_in, fan_out in pairwise(widths):
            self.stages.append(_Block(fan_in, fan_out, stride=fan_out // fan_in))
            self.stages.append(_Block(fan_out, fan_out, stride=1))
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stages(F.relu(self.bn1(self.conv1(_centred(x)))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


class MobileNetV3(nn.Module):
    """torchvision's MobileNetV3-Small with a stem that keeps a small image's resolution."""

    def __init__(self, shape: tuple[int, ...], classes: int, width: int = 16) -> None:
        from torchvision.models import mobilenet_v3_small

        super().__init__()
        # torchvision's BatchNorm momentum of 0.01 suits epochs far longer than a client's.
        stock = mobilenet_v3_small(
            num_classes=classes, width_mult=width / 16, norm_layer=nn.BatchNorm2d
        )
        stem = stock.features[0]
        stem[0] = nn.Conv2d(shape[0], stem[0].out_channels, 3, 1, 1, bias=False)
        self.features, self.classifier = stock.features, stock.classifier

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(F.adaptive_avg_pool2d(self.features(_centred(x)), 1).flatten(1))


class _Attention(nn.Module):
    """Self-attention under timm's attribute names, so that one rule narrows both."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads, self.head_dim = heads, width // heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        split = self.qkv(x).unflatten(-1, (3, self.num_heads, self.head_dim))
        query, key, value = split.permute(2, 0, 3, 1, 4).unbind(0)
        attended = F.scaled_dot_product_attention(query, key, value)
        return self.proj(attended.transpose(1, 2).flatten(2))


class _Encoder(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width), _Attention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class ViT(nn.Module):
    """Sanitizer's vision transformer: patches of 2x2 pixels, 7 blocks, 12 heads."""

    def __init__(self, shape: tuple[int, ...], classes: int, width: int = 384) -> None:
        super().__init__()
        channels, height, breadth = shape
        self.patches = nn.Conv2d(channels, width, 2, 2)
        self.position = nn.Parameter(0.02 * torch.randn(1, (height // 2) * (breadth // 2), width))
        self.blocks = nn.Sequential(*(_Encoder(width, heads=12) for _ in range(7)))
        self.norm = nn.LayerNorm(width)
        self.fc = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.patches(_centred(x)).flatten(2).transpose(1, 2) + self.position
        return self.fc(self.norm(self.blocks(x)).mean(1))
