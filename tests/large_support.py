"""Language models of any size with random weights, which are written without being held."""

import json
import math
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import torch

from fedseal.formats.files.safetensors_file import write_tensors
from fedseal.formats.lazy_weights import LazyTensor

# Linux carries getrusage's peak over from the parent, and this figure is the process's own.
_MEASURED = """
import json, re, sys
import fedseal.disputes.filing, fedseal.disputes.judging, fedseal.fingerprints.releases
from fedseal.cli import app, console
from fedseal.progress import reporting
sys.path.append(sys.argv[2])
from large_support import clocks

def memory(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

def note(stage, done, total):
    if stage not in starts:
        starts[stage] = clocks()

console.reporting = lambda show: reporting(lambda *report: (note(*report), show(*report)))
imports, measures = memory("VmRSS"), []
for command in json.loads(sys.argv[1]):
    open("/proc/self/clear_refs", "w").write("5")
    starts = {"the start": clocks()}
    code = app(command, standalone_mode=False) or 0
    since = {stage: (clocks() - began).tolist() for stage, began in starts.items()}
    measures.append({"code": code, "bytes": memory("VmHWM") - imports, "since": since})
print(json.dumps(measures))
"""


def clocks():
    """CPU time, and elapsed time less the wait for a core. The second includes waits for disks."""
    waits = Path("/proc/self/schedstat")  # some kernels lack it
    queued = int(waits.read_text().split()[1]) / 1e9 if waits.exists() else 0
    return np.array([time.process_time(), time.monotonic() - queued])


def llama_shapes(width, inner, layers, vocabulary):
    shapes = {"model.embed_tokens.weight": (vocabulary, width), "model.norm.weight": (width,)}
    for layer in range(layers):
        own = {"self_attn.q_proj": (width, width), "self_attn.o_proj": (width, width)}
        own |= {f"self_attn.{kind}_proj": (width // 4, width) for kind in "kv"}
        own |= {f"mlp.{kind}_proj": (inner, width) for kind in ("gate", "up")}
        own |= {"mlp.down_proj": (width, inner), "input_layernorm": (width,)}
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    return shapes | {"lm_head.weight": (vocabulary, width)}


def write_model(folder: Path, shapes, most_in_a_shard=2_500_000_000):
    """A folder in bf16. Each piece is a stretch of one random pool, at a place of its own."""
    pool = torch.from_numpy(np.random.default_rng(0).normal(0, 0.02, 1 << 22)).bfloat16()

    def entry(name):
        def read_range(start, stop):
            first = zlib.crc32(f"{name} {start}".encode()) % (len(pool) - (stop - start))
            return pool[first : first + stop - start]

        return LazyTensor.from_ranges(shapes[name], read_range, torch.bfloat16)

    places, values = {}, 0
    for name, shape in shapes.items():
        places[name] = f"model-{values // most_in_a_shard + 1:05}.safetensors"
        values += math.prod(shape)
    folder.mkdir(parents=True)
    for shard in set(places.values()):
        with (folder / shard).open("wb") as file:
            write_tensors(file, {n: entry(n) for n in shapes if places[n] == shard}, {})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def measured(*commands):
    """Runs commands in a new process. Gives each one's cost beyond the imports, and the output."""
    words = json.dumps([[str(word) for word in command] for command in commands])
    command = [sys.executable, "-c", _MEASURED, words, Path(__file__).parent]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *output, measures = done.stdout.splitlines()
    return json.loads(measures), "\n".join(output) + done.stderr
