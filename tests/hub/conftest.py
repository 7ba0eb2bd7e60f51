"""A stand-in for the Hub, and a small language model of which three recipients got copies."""

import json
import time
from types import SimpleNamespace

import pytest
import torch
from hub_server import standing_in
from safetensors.torch import save_file

import fedseal
from fedseal.fingerprints.hub import by_repository, screening
from fedseal.fingerprints.sampling import Extent
from fedseal.suspects.hub import client

WIDTH, LAYERS = 256, 6


def language_model():
    weights = {
        "model.embed_tokens.weight": torch.randn(512, WIDTH),
        "model.norm.weight": torch.ones(WIDTH),
    }
    for layer in range(LAYERS):
        for name, shape in {
            "self_attn.q_proj": (WIDTH, WIDTH),
            "self_attn.k_proj": (WIDTH // 2, WIDTH),
            "self_attn.v_proj": (WIDTH // 2, WIDTH),
            "self_attn.o_proj": (WIDTH, WIDTH),
            "mlp.up_proj": (2 * WIDTH, WIDTH),
            "mlp.down_proj": (WIDTH, 2 * WIDTH),
        }.items():
            weights[f"model.layers.{layer}.{name}.weight"] = torch.randn(shape) / 50
    return weights


def save_sharded(weights, folder, shards=3):
    folder.mkdir(parents=True)
    places = {
        n: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, n in enumerate(weights)
    }
    for shard in set(places.values()):
        save_file(
            {n: weights[n].contiguous() for n in weights if places[n] == shard}, folder / shard
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "README.md").write_text("A model.")
    return folder


@pytest.fixture(scope="session")
def issued(tmp_path_factory):
    keys, unmarked = tmp_path_factory.mktemp("hub") / "keys", language_model()
    keeper = fedseal.Fingerprinter(keys)
    copies = {name: dict(keeper.issue(unmarked, to=name)) for name in ("north", "south", "=west")}
    return SimpleNamespace(keys=keys, unmarked=unmarked, copies=copies, another=language_model())


@pytest.fixture
def hub():
    with standing_in() as server:
        yield server


@pytest.fixture
def push(hub, tmp_path):
    """Publishes weights in shards, and returns their pinned address."""

    def push(name, weights, **about):
        folder = save_sharded(weights, tmp_path / f"pushed/{len(list(tmp_path.glob('pushed/*')))}")
        return f"hf://{name}@{hub.publish(name, folder, **about)}"

    return push


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the client would have slept."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=time.monotonic, time=time.time)
    monkeypatch.setattr(client, "time", clock)
    return slept


@pytest.fixture
def as_if_large(monkeypatch):
    """The samples shrink with the model, which has under 3 million weights."""
    extents = Extent(1 << 17, tensors=8), Extent(1 << 19, tensors=32)
    monkeypatch.setattr(screening, "EXTENTS", extents)
    monkeypatch.setattr(by_repository, "SMALL_BYTES", 0)
