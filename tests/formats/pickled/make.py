"""Writes the files beside it: checkpoints that hold objects, and the weights that are in them.

The tests need none of these libraries. The files came from Ultralytics 8.4, Lightning 2.6 and
OmegaConf 2.4.
"""

import copy
from pathlib import Path

import lightning
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from ultralytics.nn.tasks import ClassificationModel
from ultralytics.utils import DEFAULT_CFG, DEFAULT_CFG_DICT
from ultralytics.utils.torch_utils import strip_optimizer

HERE = Path(__file__).parent


class Classifier(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.fc = torch.nn.Linear(config.model.width, 16)

    def training_step(self, batch):
        return self.fc(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def by_lightning():
    model = Classifier(OmegaConf.create({"model": {"width": 32}, "splits": ["${model.width}", 2]}))
    trainer = lightning.Trainer(max_steps=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(4, 32)))
    trainer.save_checkpoint(HERE / "lightning.ckpt")
    save_file(model.state_dict(), HERE / "lightning.safetensors")


def by_ultralytics():
    backbone = [[-1, 1, "Conv", [8, 3, 2]], [-1, 1, "C2f", [8, True]]]
    layers = {"nc": 2, "backbone": backbone, "head": [[-1, 1, "Classify", ["nc"]]]}
    model = ClassificationModel(layers).half()
    model.args = DEFAULT_CFG
    last = {"model": None, "ema": copy.deepcopy(model), "train_args": DEFAULT_CFG_DICT}
    torch.save(last, HERE / "ultralytics.pt")
    strip_optimizer(HERE / "ultralytics.pt")  # as its trainer finishes best.pt
    save_file(model.state_dict(), HERE / "ultralytics.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    by_lightning()
    by_ultralytics()
