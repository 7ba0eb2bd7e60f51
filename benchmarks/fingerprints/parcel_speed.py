"""What a parcel costs: python benchmarks/fingerprints/parcel_speed.py MODEL FOLDER

MODEL is a file or a folder. Times are the processor's, on one thread, and the median of three.
"""

import shutil
import sys
import time
from pathlib import Path
from statistics import median

import torch

import fedseal

torch.set_num_threads(1)


def seconds_for(call, *arguments):
    began = time.process_time()
    call(*arguments)
    return time.process_time() - began


def megabytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


model, folder = Path(sys.argv[1]), Path(sys.argv[2])
keys, out = folder / "keys", folder / "out"
fedseal.issue(model, "first", keys, out)  # only the first copy stores the model
times = []
for name in ("north", "south", "west"):
    shutil.rmtree(out)
    asked = fedseal.request(name, folder / "requests")
    parcel = out / "parcels" / f"{name}.parcel"
    times.append(
        (
            seconds_for(fedseal.issue, model, name, keys, out / "ordinary"),
            seconds_for(fedseal.issue_parcels, model, asked.file, keys, parcel.parent),
            seconds_for(fedseal.unpack, parcel, asked.secret, out / "copy"),
        )
    )
ordinary, making, unpacking = map(median, zip(*times))
print(f"An ordinary copy: {ordinary:.2f} s, {megabytes(out / 'ordinary'):.0f} MB")
print(f"A parcel: {megabytes(parcel.parent):.0f} MB")
print(f"  making it: {making:.2f} s, or {making / ordinary:.2f} times")
print(f"  unpacking it: {unpacking:.2f} s, or {unpacking / ordinary:.2f} times")
