"""The cost of issuing: python benchmarks/fingerprints/speed.py

Times are the processor's, on one thread.
"""

import tempfile
import time
from pathlib import Path

import torch
from federations import RECIPIENTS, Images, federate

import fedseal

torch.set_num_threads(1)


def timed(call):
    began = time.process_time()
    result = call()
    return result, time.process_time() - began


def layers(count):
    return {f"layers.{n}.weight": torch.randn(1000, 2500) for n in range(count)}


class TimedKeeper(fedseal.Fingerprinter):
    spent = 0.0

    def issue(self, *args, **kwargs):
        return self._timed(super().issue, args, kwargs)

    def restore(self, *args, **kwargs):
        return self._timed(super().restore, args, kwargs)

    def _timed(self, method, args, kwargs):
        result, seconds = timed(lambda: method(*args, **kwargs))
        self.spent += seconds
        return result


def issuing(folder):
    weights, keeper = layers(4), fedseal.Fingerprinter(folder / "wide")
    first = timed(lambda: keeper.issue(weights, to="first"))[1]
    pairs = [
        (timed(lambda: layers(4))[1], timed(lambda name=name: keeper.issue(weights, to=name))[1])
        for name in RECIPIENTS[:7]
    ]
    randn, issue = (sorted(times)[3] for times in zip(*pairs))
    print(
        f"10 million weights: randn {randn:.3f} s, a copy {issue:.3f} s ({issue / randn:.2f} times)"
    )
    print(f"  the first copy, which also hashes and stores the model: {first:.3f} s")
    task, keeper = Images("fashion-mnist"), TimedKeeper(folder / "cnn")
    task.rounds, task.chosen = 1, 1
    federate(task, 0)  # torch loads more of itself at the first step
    task.rounds, task.chosen = 3, 10
    total = timed(lambda: federate(task, 0, keeper))[1]
    print(f"issuing and restoring add {keeper.spent / (total - keeper.spent):.1%} to a round")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        issuing(Path(folder))
