"""Tracing through each disguise, and what aligning costs. Times are CPU seconds.

python benchmarks/disguises.py [MODEL]... [--seeds 3] [--whole]
"""

import argparse
import tempfile
import time
from collections import defaultdict
from unittest import mock

import torch
from torch.nn import functional as F

import fedseal
from fedseal.models.architectures import CNN, MLP, ResNet18
from fedseal.models.copying import copy_model
from fedseal.models.weights import load_weights, weights_of
from fedseal.simulation.attacks.disguise import (
    TRANSFORMER_DISGUISES,
    Renamed,
    disguised,
    disguised_transformer,
)
from fedseal.suspects.alignment import Alignment, undisguised

TRAINED = {"mlp": (MLP, 256, "fc6"), "cnn": (CNN, 32, "fc3"), "resnet": (ResNet18, 8, "fc")}
PRETRAINED = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModelForSequenceClassification"),
    "gpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "llama": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
}
RECIPIENTS, BLOCKS, TOKENS = 20, 1, 6000
IMAGES, LABELS = fedseal.sample_data().tensors


def train(model, first, last, epochs):
    optimiser = torch.optim.Adam(model.train().parameters(), 1e-3)
    order = torch.cat([first + torch.randperm(last - first) for _ in range(epochs)])
    for batch in order.split(25):
        optimiser.zero_grad()
        F.cross_entropy(model(IMAGES[batch]), LABELS[batch]).backward()
        optimiser.step()
    return model.eval()


def build(name, whole):
    if name in TRAINED:
        kind, width, _ = TRAINED[name]
        return train(kind((1, 28, 28), 10, width), 0, 1500, epochs=1)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    repository, kind = PRETRAINED[name]
    cut = {} if whole else {"n_layer" if name == "gpt2" else "num_hidden_layers": BLOCKS}
    model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32, **cut)
    if name != "vit" and not whole:
        model.resize_token_embeddings(TOKENS)
    return model.eval()


def thefts(name, model, whole):
    """The thief tunes a small model first, and saves any model in bf16."""
    if name in TRAINED:
        model = train(model, 1500, 2000, epochs=3)
        yield "none", model
        yield "units", (model := disguised(model, IMAGES[:2], TRAINED[name][2], 10))
        yield "all, renamed", Renamed(model)
        return
    yield "none", model
    example = torch.rand(1, 3, 224, 224) if name == "vit" else torch.randint(TOKENS, (1, 4))
    stream = "rotated stream" if name == "llama" else "permuted stream"
    together = model
    for disguise in ("permuted heads", "mixed heads", stream):
        change, strengths = TRANSFORMER_DISGUISES[disguise]
        if not whole:
            yield disguise, disguised_transformer(model, example, change, max(strengths))
        together = disguised_transformer(together, example, change, max(strengths))
    yield "all, renamed", Renamed(together)


def score_as_found(suspect, folder):
    with mock.patch("fedseal.fingerprints.readings.undisguised", return_value=Alignment({})):
        try:
            return fedseal.trace(suspect, folder).scores["leaker"]
        except fedseal.CannotCheck:
            return float("nan")


def trial(name, seed, whole, folder):
    torch.manual_seed(seed)
    model = build(name, whole)
    original = weights_of(model)
    fingerprints = fedseal.Fingerprinter(folder, secret=seed.to_bytes(32))
    for number in range(1, 2 if whole else RECIPIENTS):
        fingerprints.issue(original, to=f"innocent-{number}")
    load_weights(stolen := copy_model(model), fingerprints.issue(original, to="leaker"))
    for disguise, theft in thefts(name, stolen, whole):
        suspect = {n: tensor.bfloat16() for n, tensor in weights_of(theft).items()}
        seconds = []

        def timed(*models, seconds=seconds):
            start = time.process_time()
            alignment = undisguised(*models)
            seconds.append(time.process_time() - start)
            return alignment

        with mock.patch("fedseal.fingerprints.readings.undisguised", timed):
            found = fedseal.trace(suspect, folder)
        before = found.scores["leaker"] if disguise == "none" else score_as_found(suspect, folder)
        size = sum(tensor.numel() for tensor in original.values())
        yield disguise, (size, before, found.scores["leaker"], found.recipients, sum(seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*TRAINED, *PRETRAINED])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--whole", action="store_true", help="do not cut pretrained models down")
    options = parser.parse_args()
    print("| Model | Weights | Disguise | Highest z as found | Lowest z undone | Named | Seconds |")
    for name in options.models:
        rows = defaultdict(list)
        for seed in range(1, options.seeds + 1):
            with tempfile.TemporaryDirectory() as folder:
                for disguise, row in trial(name, seed, options.whole, folder):
                    rows[disguise].append(row)
        for disguise, each in rows.items():
            sizes, before, after, named, seconds = zip(*each)
            print(
                f"| {name} | {sizes[0] / 1e6:.3g} M | {disguise} | {max(before):.0f} | "
                f"{min(after):.0f} | {named.count(('leaker',))} of {len(named)} | "
                f"{max(seconds):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
