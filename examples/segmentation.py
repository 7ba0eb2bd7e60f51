"""RobWE on a U-Net: python examples/segmentation.py FOLDER

It finds the outline of a Fashion-MNIST garment that lies on a piece of a photograph. The
photograph is scikit-learn's china.jpg (danielbuechele, CC BY 2.0).
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_sample_image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, random_split

import fedseal

folder = Path(sys.argv[1])
garments = fedseal.sample_data().tensors[0][:240]
photograph = torch.tensor(load_sample_image("china.jpg")).mean(2, dtype=torch.float) / 255
pieces = photograph.unfold(0, 28, 28).unfold(1, 28, 28).reshape(-1, 1, 28, 28)[:240]
masks = garments > 0.1
test, *studios = random_split(TensorDataset(garments.where(masks, pieces), masks.float()), [80] * 3)


def block(fan_in, fan_out):
    return nn.Sequential(
        nn.Conv2d(fan_in, fan_out, 3, padding=1), nn.BatchNorm2d(fan_out), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.bottom = block(1, 8), block(8, 16), block(16, 32)
        self.up2, self.up1 = block(32 + 16, 16), block(16 + 8, 16)
        self.out = nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, images):
        fine = self.down1(images)
        coarse = self.down2(F.max_pool2d(fine, 2))
        x = self.bottom(F.max_pool2d(coarse, 2))
        x = self.up2(torch.cat([F.interpolate(x, scale_factor=2), coarse], 1))
        return self.out(self.up1(torch.cat([F.interpolate(x, scale_factor=2), fine], 1)))


def intersection_over_union(outputs, masks):
    found, wanted = outputs > 0, masks.bool()
    return (found & wanted).sum() / (found | wanted).sum()


federation = {"fraction": 1.0, "rounds": 12, "head_epochs": 1, "optimizer": "adamw", "lr": 0.01}
summary = fedseal.run(
    {"federation": federation},
    folder,
    model=UNet(),
    datasets=studios,
    test=test,
    loss=nn.BCEWithLogitsLoss(),
    metric=intersection_over_union,
)
print(f"IoU: {summary['metric']:.2f}")

own = fedseal.export(folder, client=0, out=folder / "studio-0.safetensors")
for client in (0, 1):
    print(fedseal.verify(own, folder / f"keys/client-{client}.key"))
