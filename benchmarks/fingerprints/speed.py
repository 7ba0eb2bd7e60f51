"""The cost of issuing and tracing: python benchmarks/fingerprints/speed.py issue|trace

Times are the processor's, on one thread, with the wall clock's in brackets.
"""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import torch
from federations import RECIPIENTS, Images, federate
from safetensors.torch import save_file

import fedseal
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.tracing import trace
from fedseal.fingerprints.writing import WritableFolder

torch.set_num_threads(1)


def timed(call):
    began = time.process_time(), time.perf_counter()
    result = call()
    return result, time.process_time() - began[0], time.perf_counter() - began[1]


def layers(count):
    return {f"layers.{n}.weight": torch.randn(1000, 2500) for n in range(count)}


class TimedKeeper(fedseal.Fingerprinter):
    spent = 0.0

    def issue(self, *args, **kwargs):
        return self._timed(super().issue, args, kwargs)

    def restore(self, *args, **kwargs):
        return self._timed(super().restore, args, kwargs)

    def _timed(self, method, args, kwargs):
        result, seconds, _ = timed(lambda: method(*args, **kwargs))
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


def prepare(folder):
    weights = layers(40)
    save_file(
        fedseal.Fingerprinter(folder / "keys").issue(weights, "leaker"), folder / "leak.safetensors"
    )
    kept, (model,) = WritableFolder(folder / "keys", None), KeeperFolder(folder / "keys").models
    with kept.locked():  # the others go on record without their copies being made
        for number in range(999):
            kept.add_copy(kept.models[model], f"other-{number}")


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def tracing(folder):
    maker = multiprocessing.get_context("fork").Process(target=prepare, args=(folder,))
    maker.start()
    maker.join()
    before = megabytes("VmRSS")
    found, seconds, wall = timed(lambda: trace(folder / "leak.safetensors", folder / "keys"))
    print(f"100 million weights, {found.keys_tried} recipients: named {found.recipients}")
    print(
        f"  {seconds:.1f} s ({wall:.1f} s), {megabytes('VmHWM') - before:.0f} MB beyond the imports"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"issue": issuing, "trace": tracing}[sys.argv[1]](Path(folder))
