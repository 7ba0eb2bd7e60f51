"""Traces classifiers by their scores and labels: python benchmarks/queries_scores.py --model cnn

The models are cnn, resnet (both on Fashion-MNIST) and minilm (on sentences from docstrings).
"""

import copy
import sys
from functools import cache
from pathlib import Path

import torch
from query_tracing import Trial, arguments
from torch import nn
from torch.nn import functional as F

from fedseal.models.architectures import ResNet18
from fedseal.models.calls import call
from fedseal.models.weights import logits, predict
from fedseal.simulation.data.reading import Reading
from fedseal.simulation.data.sources import load
from fedseal.suspects.batches import rows_of

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from texts import labelled_sentences

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def cnn():
    first = nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()
    second = nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()
    dense = nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*first, *second, *dense).to(memory_format=torch.channels_last)


def resnet():
    return ResNet18((1, 28, 28), 10, width=8).to(memory_format=torch.channels_last)


def minilm():
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=4)
    model.bert.embeddings.requires_grad_(False)
    return model


@cache
def images():
    corpus = load("fashion-mnist", Reading())
    return [(part.inputs(), part.labels) for part in (corpus.train, corpus.test)]


@cache
def sentences():
    from transformers import AutoTokenizer

    texts, labels = zip(*labelled_sentences(400))
    batch = AutoTokenizer.from_pretrained(MINILM)(
        list(texts), padding=True, truncation=True, max_length=12, return_tensors="pt"
    )
    parts = slice(600), slice(600, None)
    return [(rows_of(dict(batch), part), torch.tensor(labels)[part]) for part in parts]


# For each model: its maker, its data, the examples it learns from, and its optimiser.
MODELS = {
    "cnn": (cnn, images, 24_000, lambda p, rate: torch.optim.SGD(p, 0.05 * rate, 0.9)),
    "resnet": (resnet, images, 6000, lambda p, rate: torch.optim.SGD(p, 0.05 * rate, 0.9)),
    "minilm": (minilm, sentences, 480, lambda p, rate: torch.optim.AdamW(p, 2e-4 * rate)),
}


def trained(model, data, rows, epochs, optimiser, rate, loss=F.cross_entropy, anneal=False):
    (inputs, targets), model = data, copy.deepcopy(model).train()
    size = 64 if isinstance(inputs, torch.Tensor) else 16
    batches = [b for _ in range(epochs) for b in rows[torch.randperm(len(rows))].split(size)]
    steps = optimiser(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LinearLR(steps, 1, 0.05 if anneal else 1, len(batches))
    for batch in batches:
        steps.zero_grad()
        loss(logits(call(model, rows_of(inputs, batch))), targets[batch]).backward()
        steps.step()
        schedule.step()
    return model.eval()


def scores(model, inputs, count):
    return predict(model, [rows_of(inputs, rows) for rows in torch.arange(count).split(100)])


def run(name, seed, options):
    build, read, learnt, optimiser = MODELS[name]
    (train, (test_inputs, test_labels)), fresh = read(), torch.arange(10_000) + learnt
    torch.manual_seed(seed)
    unmarked = trained(build(), train, torch.arange(learnt), 1, optimiser, 1, anneal=True)
    trial = Trial(name, unmarked.state_dict(keep_vars=True), seed, options)

    def mean_of(count):
        model, copies = copy.deepcopy(unmarked), [trial.copy(n) for n in range(count)]
        model.load_state_dict({key: sum(c[key] for c in copies) / count for key in copies[0]})
        return model

    def tuned(model, count, epochs):
        return trained(model, train, fresh[:count], epochs, optimiser, 0.2)

    def new_head():
        model = mean_of(1).requires_grad_(False)
        model[-1] = nn.Linear(128, 10)
        return tuned(model, 3000, 1)

    def four_bits():
        model = mean_of(1)
        for matrix in (tensor for tensor in model.state_dict().values() if tensor.ndim > 1):
            step = matrix.abs().max() / 7
            matrix.copy_((matrix / step).round() * step)
        return model

    def student():
        torch.manual_seed(2000 + seed)
        seen = train[0][fresh]
        lessons, rows = (seen, scores(mean_of(1), seen, len(seen))), torch.arange(len(seen))
        adam = lambda parameters, rate: torch.optim.Adam(parameters, rate)  # noqa: E731
        return trained(build(), lessons, rows, 3, adam, 4e-3, F.mse_loss, anneal=True)

    @cache
    def control(kind):
        if kind == "unrelated":
            torch.manual_seed(1000 + seed)
            return trained(build(), train, fresh[: learnt // 8], 1, optimiser, 1, anneal=True)
        return tuned(unmarked, min(500, learnt // 8), 2) if kind == "tuned" else unmarked

    if trial.wants("cost"):
        count = min(len(test_labels), 10_000 if name == "cnn" else 3000)
        hits = [
            float(
                (scores(model, test_inputs, count).argmax(1) == test_labels[:count]).float().mean()
            )
            for model in (unmarked, mean_of(1))
        ]
        trial.record(case="cost", unmarked=round(100 * hits[0], 2), marked=round(100 * hits[1], 2))
    cases = {"scores: as issued": (lambda: mean_of(1), 1, 250)}
    if name == "cnn":
        cases |= {
            "scores: 8 colluders": (lambda: mean_of(8), 8, 2000),
            "scores: new head": (new_head, 1, 2000),
            "scores: 4 bits": (four_bits, 1, 2000),
            "scores: lightly tuned": (lambda: tuned(mean_of(1), 500, 5), 1, 2000),
            "scores: tuned": (lambda: tuned(mean_of(1), 10_000, 3), 1, 4000),
            "scores: distilled": (student, 1, 1000),
            "labels: as issued": (lambda: mean_of(1), 1, 1000),
            "labels: 4 colluders": (lambda: mean_of(4), 4, 5000),
        }
    for form in ("scores", "labels") if name == "cnn" else ("scores",):
        for kind in ("unmarked", "tuned", "unrelated"):
            count = 500 if name == "cnn" else 125
            cases[f"{form}: control, {kind}"] = (lambda kind=kind: control(kind), 0, count)
    for case, (make, leakers, queries) in cases.items():
        if trial.wants(case):
            torch.manual_seed(seed)
            suspect = served(make(), labels=case.startswith("labels"))
            examples = rows_of(test_inputs, slice(8))
            trial.trace(case, suspect, leakers, model=unmarked, examples=examples, queries=queries)


def served(model, labels):
    def answer(*inputs, **named):
        found = logits(model(*inputs, **named))
        return found.argmax(1) if labels else found.softmax(1)

    return answer


if __name__ == "__main__":
    given = arguments(__doc__, model="cnn")
    for number in given.seeds:
        run(given.model, number, given)
