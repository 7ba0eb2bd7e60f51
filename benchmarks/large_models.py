"""Memory and time on a large model: python benchmarks/large_models.py SIZE FOLDER

The model has Llama's shapes and random weights in bf16. It needs Linux, and room in FOLDER for the
model three times. Each command runs in a process of its own, on one thread. Each row has the CPU
time, the elapsed time less the wait for a core, and the peak of memory beyond the imports.
"""

import argparse
import math
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from fedseal.fingerprints.offsets import CHUNK, NoiseStream
from fedseal.fingerprints.writing import WritableFolder

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from large_support import clocks, llama_shapes, measured, write_model

SIZES = {
    "0.1": llama_shapes(1024, 2816, 4, 32_000),
    "0.8": llama_shapes(2048, 5632, 15, 32_000),
    "8": llama_shapes(4096, 14_336, 32, 128_256),
}
RECIPIENTS = 1000


def report(work, times, memory=None):
    shown = "" if memory is None else f"{memory / 1e6:,.0f} MB"
    print(f"| {work} | {times[0]:.1f} s | {times[1]:.1f} s | {shown} |", flush=True)


def timed(work, function, *arguments):
    began = clocks()
    function(*arguments)
    report(work, clocks() - began)


def run(work, *command, says):
    (measure,), output = measured(command)
    assert measure["code"] == 0 and says in output, output
    report(work, measure["since"]["the start"], measure["bytes"])
    return measure["since"]


def generate_noise(values):
    """Into one small buffer, which is the fastest way."""
    stream, buffer = NoiseStream(bytes(32), "model", "tensor"), np.empty(CHUNK, np.float32)
    for _ in range(values // CHUNK):
        stream.fill(buffer)


def add_recipients(keys, count):
    """On record without their files, for which no disk has room."""
    keeper = WritableFolder(keys, None)
    (model,) = keeper.models.values()
    with keeper.locked():
        for number in range(count - len(model.recipients)):
            keeper.add_copy(model, f"member-{number}")


def measure_issue(work, model, keys, copy):
    command = "issue", model, "--to", copy.name, "--keys", keys, "--out", copy.parent
    since = run(work, *command, says=copy.name)
    report("Of that, the recipient's copy", since["Writing copies (million weights)"])


def measure_further_copy(values, keys, leak, spare):
    """Both copies follow a deletion, because writing into fresh memory can cost far more."""
    shutil.rmtree(spare)
    timed("Copying the files", shutil.copytree, leak, spare)
    timed("Generating the noise", generate_noise, values)
    shutil.rmtree(spare)
    (unmarked,) = keys.glob("models/*.safetensors")
    measure_issue("issue, to a further recipient", unmarked, keys, spare / "north")
    shutil.rmtree(spare)


def measure_dispute(leak, keys, claim):
    run("trace", "trace", leak, "--keys", keys, says="TRACED to 1")
    run("claim", "claim", leak, "--keys", keys, "--out", claim, says="is conclusive")
    run("judge", "judge", claim, "--suspect", leak, says="VERIFIED:")
    print(f"The claim has {claim.stat().st_size / 1e6:.1f} MB.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES, help="in billions of weights")
    parser.add_argument("folder", type=Path, help="a new one. The keeper and a copy stay in it")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    folder, shapes = options.folder, SIZES[options.size]
    keys, leak = folder / "keys", folder / "out/south"
    folder.mkdir(parents=True)
    values = sum(map(math.prod, shapes.values()))
    print(f"{values:,} weights", flush=True)
    model = write_model(folder / "model", shapes)
    measure_issue("issue, to the first recipient", model, keys, leak)
    measure_further_copy(values, keys, leak, model)
    add_recipients(keys, RECIPIENTS)
    measure_dispute(leak, keys, folder / "leak.claim")
    (unmarked,) = keys.glob("models/*.safetensors")
    run("trace of the unmarked model", "trace", unmarked, "--keys", keys, says="NOT TRACED")
