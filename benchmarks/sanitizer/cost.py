"""Twenty clients with a patch each, and the server's share of the CPU time.

python benchmarks/sanitizer/cost.py SEED
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import torch
from federation import Federation

import fedseal

CLIENTS, IMAGES, ROUNDS, BATCH = 20, 2850, 40, 64

torch.set_num_threads(1)
seed = int(sys.argv[1])
run = Federation("mlp", [["patch"]] * CLIENTS, seed, IMAGES)
with TemporaryDirectory() as folder:
    server = fedseal.Sanitizer(run.model, run.defence, clients=CLIENTS, folder=folder, seed=seed)
    start, inspecting = process_time(), 0.0
    for sent, uploads in run.train(ROUNDS, BATCH):
        received = process_time()
        server.inspect(sent, uploads)
        inspecting += process_time() - received
    training = process_time() - start - inspecting
    accuracy, before = run.accuracy(run.model), run.attack_success(run.model)
    start = process_time()
    reported = server.finish(run.model)
    finishing = process_time() - start
    after = run.attack_success(run.model)
    keys = Path(folder).glob("keys/client-*.key")
    verified = sum(bool(fedseal.verify(run.model, key)) for key in keys)
print(f"Attack success {before.mean():.1f} -> {after.mean():.1f}, at worst {after.max():.1f}")
print(f"Accuracy {accuracy:.1f} -> {run.accuracy(run.model):.1f}")
print(f"{verified} of {CLIENTS} keys verify, and {len(reported)} clients are reported")
print(
    f"CPU seconds: clients {training:.0f}; server {inspecting:.0f} in the rounds and "
    f"{finishing:.0f} after them, {(inspecting + finishing) / training:.2f} of the clients'"
)
