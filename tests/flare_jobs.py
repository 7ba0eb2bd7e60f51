"""Small jobs for FLARE. They are in a module of their own, because the server imports the model."""

import zlib

import torch
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from torch import nn
from torch.utils.data import Subset

import fedseal

SCRIPT = __file__  # a recipe needs one, and nothing runs it


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.norm = nn.Linear(784, 16), nn.BatchNorm1d(16)
        self.out = nn.Linear(16, 10)

    def forward(self, images):
        return self.out(self.norm(self.hidden(images.flatten(1))).relu())


class TakesTheLast(ModelAggregator):
    def reset_stats(self):
        self.results = {}

    def accept_model(self, model):
        self.results[model.meta["client_name"]] = model

    def aggregate_model(self):
        return self.results[max(self.results)]


def defence():
    return Subset(fedseal.sample_data(), range(100))


def recipe(kind=FedAvgRecipe, **options):
    options = {"model": Net(), "min_clients": 3, "num_rounds": 2, "train_script": SCRIPT} | options
    return kind(name="job", **options)


def tensors(parameters):
    return {name: torch.as_tensor(value).clone() for name, value in parameters.items()}


def saved(file):
    return torch.load(file, weights_only=False)["model"]


class Sites:
    """Each step is independent of the weights, so that a restored run is the plain run."""

    def __init__(self, kind=DataKind.WEIGHTS, wrap=lambda value: value):
        self.kind, self.wrap, self.trained = kind, wrap, {}

    def __call__(self, site, name, task):
        if name == "validate":
            return DXO(DataKind.METRICS, {"accuracy": 1.0}).to_shareable()
        if name == "submit_model":  # its best model, which is not its last
            return DXO(DataKind.WEIGHTS, self.trained[site][0]).to_shareable()
        sent = from_shareable(task).data
        seed = zlib.crc32(site.encode()) + task.get_header("current_round")
        draw = torch.Generator().manual_seed(seed)
        model = tensors(sent)
        for tensor in model.values():
            tensor += 0.003 * torch.randn(tensor.shape, generator=draw) if tensor.ndim else 1
        if not isinstance(next(iter(sent.values())), torch.Tensor):
            model = {key: tensor.numpy() for key, tensor in model.items()}
        self.trained.setdefault(site, []).append(model)
        if self.kind == DataKind.WEIGHT_DIFF:
            model = {key: value - sent[key] for key, value in model.items()}
        meta = {"NUM_STEPS_CURRENT_ROUND": len(site), "initial_metrics": {"accuracy": 0.5}}
        if controls := from_shareable(task).meta.get("scaffold_c_global"):
            meta["scaffold_c_diff"] = {
                key: value + 1 for key, value in controls.items() if value.ndim
            }
        return DXO(self.kind, {k: self.wrap(v) for k, v in model.items()}, meta).to_shareable()
