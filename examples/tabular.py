"""RobWE on a table of numbers, with one logit: python examples/tabular.py FOLDER

The data is Wisconsin breast cancer (Wolberg, Street and Mangasarian), through scikit-learn.
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset, random_split

import fedseal

folder = Path(sys.argv[1])
rows, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
table = TensorDataset((rows - rows.mean(0)) / rows.std(0), labels[:, None].float())
test, *hospitals = random_split(table, [0.25] * 4)
model = nn.Sequential(
    nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
)

summary = fedseal.run(
    {"federation": {"fraction": 1.0, "rounds": 5}},
    folder,
    model=model,
    datasets=hospitals,
    test=test,
    loss=nn.BCEWithLogitsLoss(),
    metric=lambda outputs, targets: roc_auc_score(targets.cpu(), outputs.cpu()),
)
print(f"AUC: {summary['metric']:.3f}")

own = fedseal.export(folder, client=0, out=folder / "hospital-0.safetensors")
for client in (0, 1):
    print(fedseal.verify(own, folder / f"keys/client-{client}.key"))
