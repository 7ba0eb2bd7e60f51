"""Plain FedAvg on three tasks, with or without fingerprints, for these benchmarks."""

import json
import math
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import fedseal
from fedseal.simulation.data.reading import Reading
from fedseal.simulation.data.sources import load

sys.path.append(str(Path(__file__).parents[2] / "examples"))
SEEDS = (11, 12, 13)
RECIPIENTS = [f"site-{number:02}" for number in range(100)]


class Images:
    """A small CNN. Each of 100 clients has 500 images, and ten train in each of 20 rounds."""

    clients, each, chosen, rounds, batch, rate = 100, 500, 10, 20, 25, 0.05

    def __init__(self, source):
        corpus = load(source, Reading())
        self.train, self.test = (
            (2 * torch.cat(list(part.batches(5000))) - 1, part.labels)
            for part in (corpus.train, corpus.test)
        )
        if (self.train[1].diff() >= 0).all():  # a folder of images comes one class after another
            order = torch.randperm(len(self.train[1]), generator=torch.Generator().manual_seed(0))
            self.train = tuple(part[order] for part in self.train)
        channels, side, _ = self.train[0].shape[1:]
        self.shape = channels, 32 * (side // 4) ** 2

    def build(self):
        channels, features = self.shape
        model = nn.Sequential(
            *(nn.Conv2d(channels, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 10)),
        )
        for layer in (model[0], model[3], model[7]):
            nn.init.kaiming_normal_(layer.weight)
        return model.to(memory_format=torch.channels_last)

    def weights(self, model):
        return {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}

    def load(self, model, weights):
        model.load_state_dict(weights)

    def scores(self, model, inputs):
        return model(inputs.contiguous(memory_format=torch.channels_last))

    def optimiser(self, model, rate):
        return torch.optim.SGD(model.parameters(), rate, 0.5, weight_decay=5e-4, fused=True)


class Lora:
    """MiniLM with LoRA of rank 8, on docstring sentences. Four clients train for five rounds."""

    clients, each, chosen, rounds, batch, rate = 4, 80, 4, 5, 16, 3e-3
    name = "sentence-transformers/all-MiniLM-L6-v2"

    def __init__(self):
        from texts import labelled_sentences
        from transformers import AutoTokenizer

        texts, labels = zip(*labelled_sentences(330))
        tokens = AutoTokenizer.from_pretrained(self.name)(
            list(texts), padding=True, truncation=True, max_length=16, return_tensors="pt"
        )["input_ids"]
        self.train = tokens[1000:], torch.tensor(labels[1000:])
        self.test = tokens[:1000], torch.tensor(labels[:1000])

    def base(self):
        from transformers import AutoModelForSequenceClassification

        return AutoModelForSequenceClassification.from_pretrained(
            self.name, num_labels=4, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
        )

    def build(self):
        from peft import LoraConfig, get_peft_model

        return get_peft_model(self.base(), LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))

    def weights(self, model):
        from peft import get_peft_model_state_dict

        adapter = get_peft_model_state_dict(model, save_embedding_layers=False)
        return {name: tensor.clone() for name, tensor in adapter.items()}

    def load(self, model, weights):
        from peft import set_peft_model_state_dict

        set_peft_model_state_dict(model, dict(weights))

    def scores(self, model, inputs):
        return model(input_ids=inputs, attention_mask=inputs != 0).logits

    def optimiser(self, model, rate):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)


def task_named(name):
    return Lora() if name == "lora" else Images(name)


def train(task, model, positions, optimiser):
    inputs, labels = task.train
    for batch in positions.split(task.batch):
        optimiser.zero_grad()
        F.cross_entropy(task.scores(model, inputs[batch]), labels[batch]).backward()
        optimiser.step()
    return task.weights(model)


@torch.no_grad()
def accuracy(task, model, weights, most=None):
    task.load(model, weights)
    inputs, labels = (part[:most] for part in task.test)
    answers = torch.cat([task.scores(model, batch).argmax(1) for batch in inputs.split(100)])
    return 100 * float((answers == labels).float().mean())


def mixed(*parts):
    """The sum of (coefficient, weights) pairs."""
    return {name: sum(share * weights[name] for share, weights in parts) for name in parts[0][1]}


def mean(models):
    return mixed(*((1 / len(models), weights) for weights in models))


def merged(adapter, base):
    """As PEFT merges it, and then in bfloat16."""
    whole = dict(base)
    for name in (name for name in adapter if ".lora_A." in name):
        layer = name.removeprefix("base_model.model.").replace(".lora_A.", ".")
        whole[layer] = base[layer] + 2 * adapter[name.replace("lora_A", "lora_B")] @ adapter[name]
    return {name: tensor.bfloat16() for name, tensor in whole.items()}


def federate(task, seed, keeper=None):
    """The global model before each round, and after the last. The rate falls along a cosine."""
    torch.manual_seed(seed)
    model, draw = task.build(), torch.Generator().manual_seed(seed)
    shares = torch.randperm(task.clients * task.each, generator=draw).split(task.each)
    models = [task.weights(model)]
    for number in range(task.rounds):
        sent, uploads = models[-1], []
        rate = task.rate * (1 + math.cos(math.pi * number / task.rounds)) / 2
        for client in torch.randperm(task.clients, generator=draw)[: task.chosen].tolist():
            name, order = RECIPIENTS[client], torch.randperm(task.each, generator=draw)
            task.load(model, keeper.issue(sent, to=name) if keeper else sent)
            upload = train(task, model, shares[client][order], task.optimiser(model, rate))
            uploads.append(keeper.restore(upload, name, sent) if keeper else upload)
        models.append(mean(uploads))
    return model, models


def finished_run(task, seed, folder):
    """Trains with and without fingerprints, once, and gives the result to 100 recipients."""
    secret = f"benchmark {seed}".encode()
    keeper, results = fedseal.Fingerprinter(folder / "keys", secret=secret), folder / "run.json"
    if not results.exists():
        model, plain = federate(task, seed)
        found = {"unmarked": accuracy(task, model, plain[-1])}
        model, models = federate(task, seed, keeper)
        for number, weights in enumerate(models):
            save_file(weights, folder / f"{number:02}.safetensors")
        copies = [keeper.issue(models[-1], to=name) for name in RECIPIENTS]
        found["global"] = accuracy(task, model, models[-1])
        found["copies"] = sum(accuracy(task, model, copy) for copy in copies[:3]) / 3
        results.write_text(json.dumps(found))
    models = [load_file(file) for file in sorted(folder.glob("*.safetensors"))]
    return keeper, models, json.loads(results.read_text())
