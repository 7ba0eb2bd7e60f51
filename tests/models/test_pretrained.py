"""Hugging Face's models, in miniature: their heads, their own losses and their ragged inputs."""

import re

import pytest
import torch
from support import ROOT, assert_close, global_weights, key, run
from torch.nn.utils.rnn import pad_sequence

import fedseal
from fedseal.data.datasets import from_dataset
from fedseal.federation import training
from fedseal.federation.checkpoint import read_checkpoint, write_checkpoint
from fedseal.federation.messages import Phase, Plan
from fedseal.federation.optimisers import Optimisation
from fedseal.federation.recipe import Job, Recipe
from fedseal.models.copying import copy_model
from fedseal.models.layout import find_layout
from fedseal.registry.keys import load_key

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def small(kind, task="SequenceClassification"):
    import transformers

    torch.manual_seed(0)
    width = {"distilbert": "hidden_dim", "gpt2": "n_inner"}.get(kind, "intermediate_size")
    config = transformers.AutoConfig.for_model(kind, **SIZES, **{width: 128})
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def lines(count):
    """Each is a line of the licence, labelled by whether it has a comma."""
    text = [line.strip() for line in (ROOT / "LICENSE").read_text().splitlines() if line.strip()]
    return [(torch.tensor(list(line.encode()[:40])), int("," in line)) for line in text[:count]]


def padded(rows):
    tokens = pad_sequence([row[0] for row in rows], True)
    labels = torch.tensor([row[1] for row in rows])
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def two_clients(model, collate_fn=padded):
    rows = lines(16)
    return {
        "model": model,
        "datasets": [rows[:8], rows[8:]],
        "test": rows,
        "collate_fn": collate_fn,
    }


TWO = {"federation": {"clients": 2, "rounds": 1}}


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("distilbert", ["pre_classifier", "classifier"]),
        ("bert", ["bert.pooler.dense", "classifier"]),
        ("roberta", ["classifier"]),
    ],
)
def test_the_encoder_under_a_new_head_still_carries_the_slices(tmp_path, kind, head):
    assert run(tmp_path, TWO, **two_clients(small(kind)))["head"] == head
    own = load_key(key(tmp_path))
    assert all(".layer.0." in segment.tensor for segment in own.slice.segments)
    tagger = small(kind, "TokenClassification")
    assert not fedseal.verify(tagger, key(tmp_path, None))
    encoder = {n: t for n, t in global_weights(tmp_path).items() if n.startswith(f"{kind}.")}
    tagger.load_state_dict(encoder, strict=False)
    assert fedseal.verify(tagger, key(tmp_path, None))


def test_keys_made_for_the_last_layer_alone_keep_that_head(tmp_path):
    own = two_clients(small("distilbert"))
    run(tmp_path, TWO, {"model.head": "classifier"}, **own)
    stored = tmp_path / "experiment.toml"
    stored.write_text(re.sub(r"(?ms)^head = \[.*?\]$", "", stored.read_text()))
    state = read_checkpoint(tmp_path)  # release 0.1 recorded neither the head nor the settings
    write_checkpoint(
        tmp_path, {n: part for n, part in state.items() if n not in ("head", "settings")}
    )
    summary = run(tmp_path, TWO, {"federation.rounds": 2}, resume=True, **own)
    assert summary["head"] == ["classifier"] and all(row["verified"] for row in summary["clients"])


def test_a_language_model_with_tied_embeddings_trains_on_its_own_loss(tmp_path):
    def next_tokens(rows):
        batch = padded(rows)
        return batch | {"labels": batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)}

    faster = {"federation": {"optimizer": "adamw", "lr": 0.01, "head_epochs": 8, "rounds": 2}}
    summary = run(tmp_path, TWO, faster, **two_clients(small("gpt2", "CausalLM"), next_tokens))
    assert summary["loss"] < 4.2 and summary["accuracy"] is None  # guessing gives 4.85
    assert all(row["verified"] for row in summary["clients"]) and summary["false_claims"] == 0


def test_a_frozen_backbone_runs_once_a_batch_and_gives_the_same_head(monkeypatch):
    model, passes = small("distilbert"), []
    model.distilbert.transformer.register_forward_hook(lambda *_: passes.append(None))
    data = from_dataset(lines(15), collate_fn=padded, any_targets=True)
    layout = find_layout(model, data.probe(), None)
    recipe = Recipe(layout, data.probe(), Optimisation(lr=0.1), 0)
    results = {}
    for budget in (training.FEATURE_BYTES, 0):
        monkeypatch.setattr(training, "FEATURE_BYTES", budget)
        trainer = training.Trainer(copy_model(model), recipe)
        passes.clear()
        weights = trainer.train(Job(Plan(0, 0, {}, (Phase("head", 3),)), data))
        results[len(passes)] = weights
    assert_close(results[2], results[6], 1e-6)
    assert not torch.equal(results[2]["pre_classifier.weight"], model.pre_classifier.weight)
