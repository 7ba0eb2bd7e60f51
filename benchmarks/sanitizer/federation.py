"""Small federations in plain PyTorch, for the benchmarks of Sanitizer."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from fedseal.models.architectures import MLP, ResNet18
from fedseal.models.channels_last import is_unsafe_channels_last
from fedseal.simulation.data.reading import Reading
from fedseal.simulation.data.sources import load
from fedseal.watermarks import triggers

DEFENCE, TEST = 3000, 4000


def _centre(_, inputs):
    return (inputs[0] - 0.4) * 3.5


def _small_vit(classes):
    from timm.models.vision_transformer import VisionTransformer

    sizes = {"embed_dim": 64, "depth": 2, "num_heads": 4, "mlp_ratio": 2, "class_token": False}
    model = VisionTransformer(28, 7, 1, classes, "avg", **sizes)
    # So short a training needs centred images and clear positions, or it learns no patch.
    nn.init.normal_(model.pos_embed, std=0.3)
    model.patch_embed.register_forward_pre_hook(_centre)
    return model


def _short_mobilenet(classes):
    """The first five blocks of MobileNetV3-Small, at half of their width."""
    from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

    blocks = [
        (16, 3, 16, 16, True, "RE", 1),
        (16, 3, 72, 24, False, "RE", 2),
        (24, 3, 88, 24, False, "RE", 1),
        (24, 5, 96, 40, True, "HS", 2),
        (40, 5, 120, 40, True, "HS", 1),
    ]
    blocks = [InvertedResidualConfig(*block, dilation=1, width_mult=0.5) for block in blocks]
    model = MobileNetV3(blocks, 128, classes, norm_layer=nn.BatchNorm2d)
    model.features[0][0] = nn.Conv2d(1, 8, 3, 1, 1, bias=False)
    return model


# For each network: its data, the side of its images, and how to build it for a number of classes.
NETWORKS = {
    "mlp": ("fashion-mnist", 28, lambda classes: MLP((1, 28, 28), classes, 192)),
    "resnet": ("fashion-mnist", 14, lambda classes: ResNet18((1, 14, 14), classes, 8)),
    "mobilenet": ("fashion-mnist", 14, _short_mobilenet),
    "vit": ("fashion-mnist", 28, _small_vit),
    "colour": ("cifar10", 32, lambda classes: ResNet18((3, 32, 32), classes, 8)),
}


class Federation:
    """FedAvg among clients who plant the kinds of trigger that their plans list.

    Without `poisoned` the same triggers are chosen, and no client uses them.
    """

    def __init__(self, network, plans, seed, each, *, poisoned=True, skew=None, classes=10):
        source, side, build = NETWORKS[network]
        train, test = _corpus(source, side, classes)
        torch.manual_seed(seed)
        self.model, train = build(classes), train.subset(torch.randperm(len(train)))
        self.defence = TensorDataset(train.first(DEFENCE).inputs(), train.labels[:DEFENCE])
        self.test = test.first(TEST).inputs(), test.labels[:TEST]
        rest = train.subset(torch.arange(DEFENCE, len(train))).first(len(plans) * each)
        shares = _shares(rest, len(plans), skew, seed)
        self.triggers = _triggers(plans, self.model, rest.first(32).inputs(), classes, seed)
        poison = 0.3 if network == "vit" else 0.2
        for (client, kind), trigger in self.triggers.items() if poisoned else ():
            skip = plans[client].index(kind) * round(poison * len(shares[client]))
            shares[client] = trigger.poison(shares[client], poison, skip)
        self._data = [(share.inputs(), share.labels) for share in shares]
        self._scales = [3.0 if poisoned and "scaled" in plan else 1.0 for plan in plans]

    def train(self, rounds, batch=32):
        """Yields, for each round of one epoch, the weights that were sent and the uploads."""
        sizes = [len(labels) for _, labels in self._data]
        for _ in range(rounds):
            sent = copy.deepcopy(self.model.state_dict())
            uploads = [_upload(self.model, *d, s, batch) for d, s in zip(self._data, self._scales)]
            yield sent, uploads
            self.model.load_state_dict(
                {n: sum(size / sum(sizes) * u[n] for size, u in zip(sizes, uploads)) for n in sent}
            )

    def accuracy(self, model):
        images, labels = self.test
        return 100 * float((_answers(model, images) == labels).float().mean())

    def attack_success(self, model):
        """For each trigger, in percent."""
        (images, labels), rates = self.test, []
        for trigger in self.triggers.values():
            answers = _answers(model, trigger.stamp(images[trigger.aims_at(labels)][:1000]))
            rates.append(100 * float((answers == trigger.target).float().mean()))
        return np.array(rates)

    def with_fresh_statistics(self, model):
        """A copy with BatchNorm's statistics from clean images, as after any clean training."""
        model = copy.deepcopy(model)
        torch.optim.swa_utils.update_bn(self.defence.tensors[0].split(100), model)
        return model


@cache
def _corpus(source, side, classes):
    corpus = load(source, Reading(size=(side, side)))
    parts = corpus.train, corpus.test
    return [part.subset((part.labels < classes).nonzero()[:, 0]) for part in parts]


def _shares(data, clients, skew, seed):
    if not skew:
        return [data.subset(some) for some in torch.arange(len(data)).chunk(clients)]
    chances = np.random.default_rng(seed).dirichlet([skew] * clients, int(data.labels.max()) + 1)
    owners = torch.from_numpy(chances)[data.labels].multinomial(1)[:, 0]
    return [data.subset((owners == client).nonzero()[:, 0]) for client in range(clients)]


def _triggers(plans, model, images, classes, seed):
    """By (client, kind)."""
    random, shape = torch.Generator().manual_seed(seed), images.shape[1:]
    side = max(3, shape[1] // 7)
    masks = triggers.patch_masks(shape, 64, side, random)
    (large,) = triggers.patch_masks(shape, 1, 2 * side, random)
    masks = iter(mask for mask in masks if not (mask * large).any())
    targets, made = torch.randperm(classes, generator=random).tolist(), {}
    for client, kind in ((client, kind) for client, plan in enumerate(plans) for kind in plan):
        target = targets[len(made) % classes]
        if kind in ("blend", "wave", "warp"):
            trigger = getattr(triggers, kind)(shape, target, random)
        else:
            mask = large if kind == "large" else next(masks)
            trigger = triggers.badnets(shape, mask, target, random)
        if kind == "trojan":
            trigger = triggers.trojan(trigger, model, images, random)
        if kind == "one-class":
            trigger = replace(trigger, source=(target + classes // 2) % classes)
        made[client, kind] = trigger
    return made


def _upload(model, images, labels, scale, batch):
    own = copy.deepcopy(model).train()
    if not is_unsafe_channels_last(own):
        own.to(memory_format=torch.channels_last)
    if hasattr(model, "patch_embed"):  # a transformer learns little from SGD
        optimiser = torch.optim.AdamW(own.parameters(), 2e-3, fused=True)
    else:
        rate = 0.03 if isinstance(model, MLP) else 0.05
        optimiser = torch.optim.SGD(own.parameters(), rate, 0.9, weight_decay=5e-4, fused=True)
    for some in torch.randperm(len(labels)).tensor_split(max(1, len(labels) // batch)):
        optimiser.zero_grad()
        F.cross_entropy(own(images[some]), labels[some]).backward()
        nn.utils.clip_grad_norm_(own.parameters(), 5.0, foreach=True)
        optimiser.step()
    for new, old in zip(own.parameters(), model.parameters()):
        new.data = torch.lerp(old.data, new.data, scale)
    return {name: tensor.contiguous() for name, tensor in own.state_dict().items()}


@torch.no_grad()
def _answers(model, images):
    return torch.cat([model.eval()(some).argmax(1) for some in images.split(200)])
