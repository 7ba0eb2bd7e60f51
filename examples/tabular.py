"""RobWE on a table of numbers: python examples/tabular.py FOLDER

The data is Wisconsin breast cancer (Wolberg, Street and Mangasarian), through scikit-learn.
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import TensorDataset, random_split

import fedseal

folder = Path(sys.argv[1])
rows, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
table = TensorDataset((rows - rows.mean(0)) / rows.std(0), labels)
test, *hospitals = random_split(table, [0.25] * 4)
model = nn.Sequential(
    nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
)

settings = {"federation": {"fraction": 1.0, "rounds": 5}}
summary = fedseal.run(settings, folder, model=model, datasets=hospitals, test=test)
print(f"Accuracy: {summary['accuracy']:.0%}")

own = fedseal.export(folder, client=0, out=folder / "hospital-0.safetensors")
for client in (0, 1):
    print(fedseal.verify(own, folder / f"keys/client-{client}.key"))
