"""Traces a student that learnt from a copy's text: python benchmarks/students/language.py 1

`issue` refuses a model that writes text. This one predicts a letter from the eight before it, so
it can be issued as a classifier. It is trained on WordNet's definitions. The numbers are seeds.
"""

import copy
import string
import sys
import tempfile
from functools import partial

import torch
from distil import RECIPIENTS, show
from tasks import definitions, outputs, trained
from torch import nn
from torch.nn import functional as F

import fedseal

LETTERS, CONTEXT = " " + string.ascii_lowercase, 8
PLACES = len(LETTERS) * torch.arange(CONTEXT)


def network(width):
    letters = nn.EmbeddingBag(CONTEXT * len(LETTERS), width)
    hidden = nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(letters, *hidden, nn.Linear(width, len(LETTERS)))


def real_text():
    """Contexts, and the letter that follows each."""
    text = " ".join(" ".join(words) for words, _ in definitions("noun"))
    windows = torch.tensor([LETTERS.index(letter) for letter in text]).unfold(0, CONTEXT + 1, 9)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return windows[:, :-1] + PLACES, windows[:, -1]


def written_by(model, starts, length):
    """The same for text that the model samples, at temperature 1."""
    contexts, letters = [starts], []
    for _ in range(length):
        letters.append(torch.multinomial(model(contexts[-1]).softmax(1), 1))
        contexts.append(torch.cat([(contexts[-1] - PLACES)[:, 1:], letters[-1]], 1) + PLACES)
    return torch.cat(contexts[:-1]), torch.cat(letters)[:, 0]


def main(seed, folder):
    contexts, letters = real_text()
    examples, starts, tested = contexts[:10_000], contexts[10_000:11_000], slice(20_000, 40_000)
    model = trained(partial(network, 128), contexts[-150_000:], letters[-150_000:], 1, seed)
    keeper, leaked = fedseal.Fingerprinter(folder, secret=seed.to_bytes(32)), copy.deepcopy(model)
    for name in reversed(RECIPIENTS):
        weights = keeper.issue(model.state_dict(), name, model=model, examples=examples)
    leaked.load_state_dict(weights)
    for name, teacher in (("the copy", leaked), ("the unmarked model", model)):
        perplexity = F.cross_entropy(outputs(teacher, contexts[tested]), letters[tested]).exp()
        student = trained(partial(network, 64), *written_by(teacher, starts, 200), 1, 1000 + seed)
        found = fedseal.trace(student.forward, folder, None, model, examples, len(examples))
        show(f"a student of {name}, whose perplexity is {perplexity:.3f}", found)


if __name__ == "__main__":
    for seed in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            main(int(seed), folder)
