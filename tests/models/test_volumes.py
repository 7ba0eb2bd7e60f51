"""MONAI's networks, data sets and losses, as its tutorials use them."""

import pytest
import torch
from monai import transforms
from monai.data import Dataset, MetaTensor, list_data_collate
from monai.losses import DiceCELoss
from monai.networks.nets import BasicUNet, SegResNet, UNet
from safetensors.torch import load_file
from support import key, run
from torch import nn

import fedseal
from fedseal import FedsealError
from fedseal.data.datasets import from_dataset, probe_of
from fedseal.data.examples import rows_at_once
from fedseal.models.layout import find_layout

KEYS = ["image", "label"]


def scans(count, side=12):
    """A bright ball in noise."""
    grid = torch.stack(torch.meshgrid(*[torch.arange(side)] * 3, indexing="ij"))
    rows = []
    for number in range(count):
        centre = torch.randint(3, side - 3, (3, 1, 1, 1))
        ball = ((grid - centre).square().sum(0, keepdim=True) < 12).float()
        image = MetaTensor(ball + 0.3 * torch.randn(ball.shape))
        rows.append({"image": image, "label": MetaTensor(ball), "id": f"scan-{number}"})
    return rows


def cropped(count):
    steps = [
        transforms.CropForegroundd(KEYS, "image"),  # it adds the corners to each row
        transforms.RandCropByPosNegLabeld(KEYS, "label", (8, 8, 8), num_samples=3),
    ]
    return Dataset(scans(count), transforms.Compose(steps).set_random_state(count))


def u_net():
    return UNet(3, 1, 2, channels=(8, 16), strides=(2,), num_res_units=1)


def dice(outputs, masks):
    found = outputs.argmax(1, keepdim=True)
    return 2 * (found * masks).sum() / (found.sum() + masks.sum())


@pytest.mark.slow
def test_a_u_net_learns_from_crops_and_its_mark_is_conclusive(tmp_path):
    federation = {"clients": 2, "rounds": 6, "batch_size": 2, "optimizer": "adamw"}
    summary = run(
        tmp_path,
        {"federation": federation, "scheme.research_keys": False},
        model=u_net(),
        datasets=[cropped(4), cropped(5)],
        test=Dataset(scans(3)),
        loss=DiceCELoss(to_onehot_y=True, softmax=True),
        metric=dice,
    )
    assert summary["metric"] > 0.6
    model = u_net()
    model.load_state_dict(load_file(fedseal.export(tmp_path, 0, tmp_path / "own.safetensors")))
    assert fedseal.verify(model, key(tmp_path)).conclusive
    assert not fedseal.verify(model, key(tmp_path, 1))
    assert not fedseal.verify(u_net(), key(tmp_path))


@pytest.mark.parametrize("collate_fn", [None, list_data_collate])
def test_all_crops_join_the_batch_as_plain_tensors(collate_fn):
    data = from_dataset(cropped(4), collate_fn=collate_fn, any_targets=True, model=u_net())
    images, masks = data.pairs(torch.tensor([0, 3]))
    assert images.shape == masks.shape == (6, 1, 8, 8, 8)
    assert type(images) is type(masks) is torch.Tensor
    assert (images - masks).abs().mean() < 0.3


def test_a_head_trains_on_the_crops_of_every_row(tmp_path):
    """Its features are held, and there are more of them than rows."""
    rows = [
        [{"img": torch.rand(4), "seg": torch.tensor([n + k / 2])} for k in (0, 1)] for n in (0, 1)
    ]
    model, seen = nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 1)), []

    def loss(outputs, targets):
        seen.append(sorted(targets.flatten().tolist()))
        return (outputs - targets).square().mean()

    run(tmp_path, {"federation.clients": 1}, model=model, datasets=[rows], test=rows, loss=loss)
    assert seen and all(targets == [0, 0.5, 1, 1.5] for targets in seen)


class WithAge(nn.Module):
    def forward(self, image, age):
        raise NotImplementedError


def test_a_row_gives_a_model_what_its_forward_takes():
    row = {"image": torch.rand(3), "label": 1, "age": 60.0, "spacing": torch.ones(2)}
    assert probe_of([row], model=nn.Linear(3, 2)).shape == probe_of([row]).shape == (2, 3)
    assert list(probe_of([row], model=WithAge())) == ["image", "age"]
    assert probe_of([{"ct": torch.rand(3), "label": 1}], model=nn.Linear(3, 2)).shape == (2, 3)
    with pytest.raises(
        FedsealError, match=r"gives t1, t2, and the model's forward\(\) takes input"
    ):
        probe_of([{"t1": 0.0, "t2": 0.0, "label": 1}], model=nn.Linear(3, 2))
    with pytest.raises(FedsealError, match="takes image, age"):
        probe_of([{"image": torch.rand(3), "label": 1}], model=WithAge())


def test_large_volumes_are_fetched_a_few_at_a_time():
    assert rows_at_once(torch.empty(2, 4, 240, 240, 155, device="meta"), 64) == 1
    assert rows_at_once(torch.empty(2, 3, 512, 512, device="meta"), 64) == 64


@pytest.mark.parametrize(
    "build",
    [
        lambda: BasicUNet(2, 1, 1, features=(4, 4, 4, 4, 4, 16)),
        lambda: SegResNet(2, init_filters=8, blocks_down=(1, 1), blocks_up=(1,)),
    ],
    ids=["BasicUNet", "SegResNet"],
)
def test_a_last_layer_of_16_weights_gets_a_conclusive_mark_in_an_own_loop(tmp_path, build):
    model, rows = build(), [{"image": x, "label": x > 0.5} for x in torch.rand(2, 1, 32, 32)]
    example = rows[0]["image"][None]
    assert len(find_layout(model, example, None).head_modules) > 1
    server = fedseal.RobWEServer(build(), example, clients=1, folder=tmp_path)
    client = fedseal.RobWEClient(
        model, example, invitation=server.invite(0), folder=tmp_path, head_epochs=1
    )
    server.register([client.commitment])
    assert not fedseal.verify(model, client.key_file)
    client.train(server.broadcast(), rows, loss=lambda scores, masks: (scores * masks).mean())
    assert fedseal.verify(model, client.key_file).conclusive
