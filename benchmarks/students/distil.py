"""Distils students from a copy and traces them: python benchmarks/students/distil.py cifar10 1 2 3

The tasks are fashion-mnist, cifar10 and wordnet, which needs Debian's wordnet-base. The numbers are
seeds. With --more, other students and thefts are tried in place of the usual ones.
"""

import argparse
import copy
import shutil
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch
from tasks import TASKS, outputs, trained

import fedseal

RECIPIENTS = [f"member-{number}" for number in range(100)]
COPIES_TESTED = 10


class Release:
    """A trained model, issued to 100 recipients, of whom the first leaks."""

    def __init__(self, task, seed, folder):
        self.task, self.seed, self.folder = task, seed, folder
        self.model = trained(task.teacher, *task.owner, task.epochs, seed)
        keeper = fedseal.Fingerprinter(folder, secret=seed.to_bytes(32))
        unmarked, losses, start = self.accuracy(self.model, task.unseen), [], time.process_time()
        given = {"model": self.model, "examples": task.keeper, "loss": task.loss}
        copies = [keeper.issue(self.model.state_dict(), name, **given) for name in RECIPIENTS]
        seconds = time.process_time() - start
        self.leaked = copy.deepcopy(self.model)
        for weights in reversed(copies[:COPIES_TESTED]):
            self.leaked.load_state_dict(weights)
            losses.append(unmarked - self.accuracy(self.leaked, task.unseen))
        costs = [keeper.cost_of(name) for name in RECIPIENTS]
        print(
            f"seed {seed}: accuracy {unmarked:.2f}, issued in {seconds:.0f} CPU seconds, "
            f"estimated loss {fmean(c.loss for c in costs):.2f}, "
            f"changed {fmean(c.changed for c in costs):.1f}%, test loss {fmean(losses):.2f} "
            f"(worst {max(losses):.2f}, leaker {losses[-1]:.2f})",
            flush=True,
        )

    def accuracy(self, model, examples=None):
        inputs, labels = examples or self.task.test
        return 100 * float((outputs(model, inputs).argmax(1) == labels).float().mean())

    def student(self, temperature, teacher=None, kind=None, inputs=None, epochs=None):
        """At temperature 0 it learns from labels alone."""
        inputs = self.task.thief if inputs is None else inputs
        answers = outputs(teacher or self.leaked, inputs)
        make = self.task.students[kind or next(iter(self.task.students))]
        targets = answers if temperature else answers.argmax(1)
        epochs = epochs or self.task.student_epochs
        return trained(make, inputs, targets, epochs, 1000 + self.seed, temperature or 1.0)

    def report(self, name, suspect, queries=10_000, gives_labels=False, examples=None):
        def answer(inputs):
            scores = suspect(torch.as_tensor(inputs))
            return scores.argmax(1) if gives_labels else scores.softmax(1)

        examples = self.task.keeper[: examples or queries]
        found = fedseal.trace(answer, self.folder, None, self.model, examples, queries)
        shutil.rmtree(self.folder / "answers")
        show(f"{name}, {queries} queries, accuracy {self.accuracy(suspect):.1f}", found)


def show(name, found):
    innocent = max(z for other, z in found.scores.items() if other != RECIPIENTS[0])
    print(
        f"  {name}: named {list(found.recipients)}, leaker {found.scores[RECIPIENTS[0]]:.1f}, "
        f"innocents {innocent:.1f}, threshold {found.threshold:.1f} "
        f"[{time.process_time():.0f} s]",
        flush=True,
    )


def usual(release):
    release.report("temperature 4", release.student(4), 1000)
    release.report("temperature 1", release.student(1))
    release.report("student of the unmarked model", release.student(1, release.model))
    release.report("labels alone", release.student(0))


def more(release):
    task = release.task
    for kind in list(task.students)[1:]:
        release.report(f"{kind}, temperature 1", release.student(1, kind=kind))
    student = release.student(4)
    release.report("temperature 4, serving labels", student, gives_labels=True)
    release.report("temperature 4, other data", release.student(4, inputs=task.other_data()))
    release.report("temperature 1, other data", release.student(1, inputs=task.other_data()))
    release.report("temperature 1, 2,000 inputs", release.student(1, inputs=task.thief[:2000]))
    everything = torch.cat([task.thief, task.owner[0]])
    release.report("labels alone, more inputs", release.student(0, inputs=everything, epochs=8))
    release.report("the copy", release.leaked, 500)
    release.report("the copy, by random queries", release.leaked, 500, examples=8)
    show("the copy's weights", fedseal.trace(release.leaked.state_dict(), release.folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--more", action="store_true")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    task = TASKS[arguments.task]()
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            (more if arguments.more else usual)(Release(task, seed, Path(folder)))


if __name__ == "__main__":
    main()
