"""What screening fetches: python benchmarks/fingerprints/screening.py KEYS SUSPECT...

Each suspect, a file or a folder, is served by the tests' stand-in for the Hub and scanned with
downloads forbidden. The bytes are those of every answer's body, and the time includes the server's.
"""

import sys
import time
from pathlib import Path

import torch

import fedseal

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from hub_server import standing_in

torch.set_num_threads(1)


def screen(suspect, keys):
    with standing_in() as hub:
        commit = hub.publish("some/suspect", suspect)
        files = hub.repositories["some/suspect"].commits[commit].values()
        began = time.process_time()
        (row,) = fedseal.scan("hf://some/suspect", keys, download=0).rows
        seconds = time.process_time() - began
    requests = sum(not path.startswith("/storage") for path, _ in hub.requests)
    size = sum(file.stat().st_size for file in files)
    print(
        f"{suspect}: {hub.bytes_served / 1e6:.1f} of {size / 1e6:,.0f} MB in {requests} requests, "
        f"{seconds:.1f} s of CPU. {row.result} {row.cause}"
    )
    if row.trace is not None:
        print(row.trace)


if __name__ == "__main__":
    for suspect in sys.argv[2:]:
        screen(Path(suspect), sys.argv[1])
