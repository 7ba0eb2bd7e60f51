"""RobWE on a regression, with FedProx: python examples/regression.py FOLDER

The data is the progress of diabetes (Efron, Hastie, Johnstone and Tibshirani), through
scikit-learn.
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import TensorDataset, random_split

import fedseal

folder = Path(sys.argv[1])
rows, progress = ((v - v.mean(0)) / v.std(0) for v in load_diabetes(return_X_y=True))
table = TensorDataset(torch.tensor(rows), torch.tensor(progress)[:, None])
test, *clinics = random_split(table, [0.25] * 4)
model = nn.Sequential(
    nn.Linear(10, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
)


def explained_variance(outputs, targets):
    return 1 - (outputs - targets).square().mean() / targets.var(correction=0)


summary = fedseal.run(
    {"federation": {"fraction": 1.0, "rounds": 5, "head_epochs": 2, "proximal": 0.1}},
    folder,
    model=model,
    datasets=clinics,
    test=test,
    loss=nn.MSELoss(),
    metric=explained_variance,
)
print(f"R squared: {summary['metric']:.2f}")

own = fedseal.export(folder, client=0, out=folder / "clinic-0.safetensors")
for client in (0, 1):
    print(fedseal.verify(own, folder / f"keys/client-{client}.key"))
