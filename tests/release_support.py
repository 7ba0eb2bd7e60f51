"""Small models and folders for the tests of `fedseal.issue`."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import fedseal


def weights(seed=0, width=96):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, width), nn.ReLU(), nn.Linear(width, 64)).state_dict()


def nudged(state, size=0.1):
    return {name: t + size * t.std() * torch.randn_like(t) for name, t in state.items()}


def flat(state):
    return torch.cat([tensor.flatten() for tensor in state.values()])


def fill(folder, files):
    """Writes text, JSON, safetensors and PyTorch files, each as its name or its value says."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif name.endswith(".json"):
            path.write_text(json.dumps(content))
        elif name.endswith(".safetensors"):
            save_file(content, path)
        else:
            torch.save(content, path)
    return folder


def files_in(folder):
    return {p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir()}


class Vendor:
    """Issues to north and south in a temporary folder."""

    def __init__(self, root: Path):
        self.keys, self.out = root / "keys", root / "out"
        self.north = self.out / "north"

    def issue(self, model, to=("north", "south"), **options):
        return fedseal.issue(model, to, self.keys, self.out, **options)

    def named(self, suspect):
        return fedseal.trace(suspect, self.keys).recipients
