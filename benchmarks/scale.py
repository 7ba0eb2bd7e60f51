"""Time and peak memory as clients grow: python benchmarks/scale.py robwe|sanitizer|methods

Each line is a whole run in a process of its own.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import fedseal

ROBWE = {"data": {"partition": "iid", "max_test": 1000}, "federation.rounds": 3}
WIDE_BODY = {"model.name": "mlp"}
SERVER = {"federation.rounds": 2, "data.max_per_client": 128, "sanitizer.relearning_steps": 1}
SERVER |= {"data.max_test": 100}
RUNS = {
    "robwe": [
        *(("robwe", n, ROBWE | {"data.max_per_client": 60}) for n in (100, 1000)),
        ("robwe", 10_000, ROBWE | WIDE_BODY),
    ],
    "sanitizer": [("sanitizer", n, SERVER) for n in (20, 50, 100, 200)],
    "methods": [
        (preset, 4, SERVER | {"data.max_per_client": 2850})
        for preset in ("backdoor", "sanitizer", "sanitizer-paper", "full-recovery")
    ],
}


def measure(preset, clients, settings):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        summary = fedseal.run(preset, folder, overrides=settings | {"federation.clients": clients})
        whole, timing = (
            time.perf_counter() - start,
            json.loads(Path(folder, "timing.json").read_text()),
        )
    round, server = (fmean(r[part] for r in timing["rounds"][1:]) for part in ("round", "server"))
    verified = (
        sum(bool(row["verified"]) for row in summary["clients"]) if preset == "robwe" else "–"
    )
    cells = preset, clients, f"{round:.2f}", f"{server:.2f}", f"{whole:.0f}"
    print("", *cells, f"{timing['peak_memory_mb']:.0f}", f"{verified} |", sep=" | ", flush=True)


if __name__ == "__main__":
    print("| preset | clients | round, s | server, s | whole run, s | peak MB | verified |")
    print("|---" * 7 + "|", flush=True)
    for line in RUNS[sys.argv[1]]:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=line)
        process.start()
        process.join()
