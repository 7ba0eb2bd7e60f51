"""Which leaks are proved: python benchmarks/fingerprints/parcel_proofs.py TASK FOLDER [SEED...]

TASK is fashion-mnist, lora or gguf. For gguf, LLAMA_CPP names what .ci/install-llama-cpp made. A
seed fixes the training. Every secret is random, since a repeatable one would prove nothing.
"""

import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import torch
from federations import RECIPIENTS, SEEDS, accuracy, federate, mean, merged, task_named, train
from safetensors.torch import load_file, save_file

import fedseal
from fedseal.parcels.protocol import BLOCKS
from fedseal.simulation.attacks.rounding import rounded
from fedseal.simulation.attacks.staging import staged_copy

NAMES = RECIPIENTS[:10]
LEAKER, BYSTANDER = NAMES[:1], RECIPIENTS[10]


class Dispute:
    """A keeper, its recipients and an arbiter."""

    def __init__(self, model, folder, names):
        self.model, self.folder, self.keys = model, folder, folder / "keys"
        self.asked = {name: fedseal.request(name, folder / "requests") for name in names}
        files = [asked.file for asked in self.asked.values()]
        self.parcels = fedseal.issue_parcels(model, files, self.keys, folder / "sent").copies

    def unpack(self, name):
        return fedseal.unpack(self.parcels[name], self.asked[name].secret, self.folder / name).copy

    def result(self, suspect, accused, base=None):
        """Only those whose number was not recovered are asked for a disclosure."""
        claim = self.folder / "leak.claim"
        filing = fedseal.claim(suspect, claim, keys=self.keys, base=base, no_uploads=True)
        if not filing:
            return "nobody named"
        answers = {
            name: fedseal.disclose(self.asked[name].secret, text, self.folder / f"{name}.answer")
            for name, text in filing.readings.items()
            if name not in filing.recovered
        }
        finding = fedseal.judge(
            claim,
            suspect,
            base=base,
            recipient_keys={name: asked.public_key for name, asked in self.asked.items()},
            disclosures=[answer.file for answer in answers.values()],
        )
        ruling = finding.to_dict()["claims"][0]
        proved = set(ruling["proved"]) if finding.conclusive else set()
        counts = {
            "proved": len(proved - answers.keys()),
            "convicted": len(proved & answers.keys()),
            "cleared": len(ruling["refuted"]),
            "on the keeper's word": len(set(ruling["recipients"]) - proved),
            "missed": len(set(accused) - set(filing.recipients)),
            "innocents named": len(set(filing.recipients) - set(accused)),
        }
        cells = [f"{count} {what}" for what, count in counts.items() if count]
        return ", ".join(cells + [f"{a.matches}/{a.readings}" for a in answers.values()])


def with_blocks_reset(copy, base, share):
    def is_reset(tensor):
        return torch.arange(tensor.numel()).view_as(tensor) % BLOCKS < share * BLOCKS

    return {name: torch.where(is_reset(own), base[name], own) for name, own in copy.items()}


def delivered(task, seed, folder, names):
    """A federation's last model goes to those who may leak it, and to one who never does."""
    if not (trained := folder.with_suffix(".pt")).exists():
        models = federate(task, seed)[1]
        torch.save([models[0], models[-1]], trained)
    torch.manual_seed(seed)
    model, models = task.build(), torch.load(trained)
    save_file(models[-1], folder / "model.safetensors")
    dispute = Dispute(folder / "model.safetensors", folder, [*names, BYSTANDER])
    return model, models, dispute, [load_file(dispute.unpack(name)) for name in names]


def images(task, seed, folder):
    task.batch = type(task).batch
    model, models, dispute, copies = delivered(task, seed, folder, NAMES)
    task.batch, last, own = 50, len(task.train[1]), copies[0]

    def tuned(weights):
        task.load(model, weights)
        order = torch.cat([last - 1 - torch.randperm(10_000) for _ in range(3)])
        return train(task, model, order, torch.optim.SGD(model.parameters(), 0.01, 0.9))

    yield "as issued", dispute.result(own, LEAKER)
    four_bits = {name: rounded(t, 4) if t.ndim > 1 else t for name, t in own.items()}
    yield "4 bits", dispute.result(four_bits, LEAKER)
    yield "tuned", dispute.result(tuned(own), LEAKER)
    yield "mean of 10", dispute.result(mean(copies), NAMES)
    yield "mean of 10, tuned", dispute.result(tuned(mean(copies)), NAMES)
    for share, name in zip((0.5, 0.75), NAMES[1:]):
        reset = with_blocks_reset(copies[NAMES.index(name)], models[0], share)
        yield f"{share:.0%} of the blocks reset", dispute.result(reset, [name])
    guessed = torch.randint(2, (BLOCKS,)).tolist()
    staged = staged_copy(dispute.keys, dispute.asked[BYSTANDER].sha256, guessed)
    yield "staged with guessed bits", dispute.result(staged, [BYSTANDER])
    keeper = fedseal.Fingerprinter(folder / "ordinary")
    ordinary = [keeper.issue(models[-1], to=name) for name in NAMES[:3]]
    for kind, some in {"unmarked": models[-1:], "ordinary": ordinary, "parcel": copies[:3]}.items():
        scores = [accuracy(task, model, weights) for weights in some]
        yield f"accuracy, {kind}", f"{sum(scores) / len(scores):.2f}"


def adapter(task, seed, folder):
    model, _, dispute, copies = delivered(task, seed, folder, LEAKER)
    base = task.base().state_dict()
    task.load(model, copies[0])
    tuned = train(task, model, torch.randperm(160), task.optimiser(model, 1e-3))
    yield "merged", dispute.result(merged(copies[0], base), LEAKER, base)
    yield "tuned and merged", dispute.result(merged(tuned, base), LEAKER, base)


def language_model(_task, _seed, folder):
    from huggingface_hub import snapshot_download

    tools, whole, leak = Path(os.environ["LLAMA_CPP"]), folder / "F16.gguf", folder / "Q4_K_M.gguf"
    wanted = ["*.safetensors", "config.json", "*token*.json"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)
    dispute = Dispute(model, folder, LEAKER)
    convert = sys.executable, tools / "src/convert_hf_to_gguf.py", dispute.unpack(LEAKER[0])
    dispute.parcels[LEAKER[0]].unlink()
    for command in (
        [*convert, "--outtype", "f16", "--outfile", whole],
        [tools / "bin/llama-quantize", whole, leak, "Q4_K_M", "1"],
    ):
        subprocess.run(command, check=True, capture_output=True)
    yield "Q4_K_M", dispute.result(leak, LEAKER)


name, rows = sys.argv[1], defaultdict(list)
task = None if name == "gguf" else task_named(name)
for seed in map(int, sys.argv[3:] or SEEDS):
    shutil.rmtree(folder := Path(sys.argv[2], f"{name}-{seed}"), ignore_errors=True)
    folder.mkdir(parents=True)
    results = {"lora": adapter, "gguf": language_model}.get(name, images)
    for theft, result in results(task, seed, folder):
        print(f"seed {seed}, {theft}: {result}", file=sys.stderr, flush=True)
        rows[theft].append(result)
    shutil.rmtree(folder)
for theft, cells in rows.items():
    print(theft, *cells, sep=" | ")
