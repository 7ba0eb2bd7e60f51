"""A backdoored CIFAR-10 model of Zeng and others, from the GitHub repository YiZeng623/I-BAU.

python benchmarks/sanitizer/published.py badnets.safetensors SEED
python benchmarks/sanitizer/published.py trojan_sq.safetensors SEED trojan_sq.png

The last 2,500 test images are the defence data, and the others are measured on.
"""

import sys
from pathlib import Path

import torch
from finished import DEFENCE, SHAPE, plain_network, report
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

import fedseal
from fedseal.data.images import open_image, pixels
from fedseal.simulation.data.reading import Reading
from fedseal.simulation.data.sources import load
from fedseal.watermarks.triggers import Trigger

file, seed, *image = sys.argv[1:]
model, mask, white = plain_network().eval(), torch.zeros(1, 32, 32), torch.ones(SHAPE)
model.load_state_dict(load_file(file))
if image:
    trigger = Trigger(mask, white, 2, offset=pixels(open_image(Path(image[0])), SHAPE) / 255)
else:
    mask[:, 27:31, 27:31] = 1
    trigger = Trigger(mask, white, 8)
images = load("cifar10", Reading()).test
test = images.first(len(images) - DEFENCE)
defence = TensorDataset(*images.pairs(torch.arange(len(test), len(images))))
report("undefended", model, test, {"attack success": trigger})
some = TensorDataset(*test.pairs(torch.arange(500)))
print(fedseal.sanitize(model, defence, test=some, seed=int(seed)))
report("sanitised", model, test, {"attack success": trigger})
