import copy

import pytest
import timm
import torch
from support import model_of, sample
from torch import nn

from fedseal.models.build import Blueprint
from fedseal.models.layout import find_layout
from fedseal.schemes.sanitizer import subnet, targets
from fedseal.schemes.sanitizer.recovery import Search, refine

IMAGES = nn.functional.pad(sample()[0][:2], (2, 2, 2, 2)).expand(-1, 3, -1, -1)


def build(name):
    torch.manual_seed(0)
    if name == "timm":
        return timm.create_model("test_vit", img_size=32, num_classes=10).eval()
    return Blueprint(name=name, shape=(3, 32, 32), classes=10).build().eval()


def cut(model, share, update=None, images=IMAGES):
    units = subnet.find_units(model, images, find_layout(model, images, None).last_layer)
    selection = subnet.select(units, update or {}, share, least=1)
    return subnet.narrow(model, selection, images), selection


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("mlp", None),
        ("resnet18", 0.0397),
        ("mobilenet-v3", 0.0482),
        ("vit", 0.0387),
        ("timm", None),
    ],
)
def test_all_units_give_the_model_and_a_fifth_gives_the_published_share(name, published):
    model = build(name)
    whole, selection = cut(model, 1.0)
    subnet.fold_means(whole, model, selection, IMAGES)
    torch.testing.assert_close(whole(IMAGES), model(IMAGES))
    narrow, selection = cut(model, 0.2)
    subnet.fold_means(narrow, model, selection, IMAGES)
    assert narrow(IMAGES).shape == (2, 10) and size(narrow) < 0.25 * size(model)
    if published:
        assert size(narrow) / size(model) == pytest.approx(published, rel=0.15)


def test_the_units_that_moved_are_kept_and_the_rest_become_their_mean(sanitizer):
    model, images = model_of(sanitizer), sample()[0][:200]
    moved = torch.zeros_like(model.fc1.weight).index_fill(0, torch.arange(5, 69), 1)
    narrow, selection = cut(model, 0.5, {"fc1.weight": moved}, images[:2])
    assert torch.equal(narrow.fc1.weight, model.fc1.weight[5:69])
    assert (narrow(images).mean(0) - model(images).mean(0)).abs().max() > 0.1
    subnet.fold_means(narrow, model, selection, images)
    torch.testing.assert_close(narrow(images).mean(0), model(images).mean(0), atol=1e-4, rtol=0)


def test_recovery_is_the_same_stacked_in_turn_or_within_a_budget(sanitizer):
    files = "client-0.safetensors", "models/undefended.safetensors"
    models = [model_of(sanitizer, file).requires_grad_(False) for file in files]
    found = []
    for at_once, stack in ((10_000, False), (10_000, True), (1, False)):
        searches = [Search.start(10, (1, 28, 28), 1.0) for _ in models]
        refine(copy.deepcopy(models), searches, sample()[0][:16].split(8), at_once, stack)
        found.append(torch.stack([search.free for search in searches]))
    assert (found[0][0] - found[0][1]).abs().mean() > 0.01
    assert all((other - found[0]).abs().mean() < 1e-4 for other in found[1:])


def test_among_many_classes_the_hopeless_are_dropped():
    search = Search.start(200, (1, 4, 4), 0.2)
    search.gain, search.rounds = torch.linspace(0, 1, 200).roll(30), 4
    targets.drop_hopeless(search)
    assert len(search.classes) == 200  # no backdoor has formed yet
    search.gain += 30
    for _ in range(6):
        targets.drop_hopeless(search)
    assert len(search.classes) == 10 and targets.by_gain(search).trigger.target == 29


def test_the_published_rule_takes_the_outlier_among_the_masks():
    search = Search.start(10, (1, 4, 4), 0.2)
    search.free[:, 0] += torch.linspace(0, 0.2, 10)[:, None, None]
    assert not targets.by_outlier(search).is_reported
    search.free[7, 0] = -6
    finding = targets.by_outlier(search)
    assert finding.is_reported and finding.trigger.target == 7
