"""The last part of the demo: a staged leak fails, and a real one is proved."""

import secrets
from itertools import count
from pathlib import Path

import fedseal
from fedseal.cli.console import out


def prove_a_leak(model: Path, parent: Path) -> None:
    from safetensors.torch import load_file, save_file

    from fedseal.parcels.protocol import BLOCKS
    from fedseal.simulation.attacks.rounding import rounded
    from fedseal.simulation.attacks.staging import staged_copy

    out.print("\nParcels: the South clinic gets a copy that the keeper never sees", style="bold")
    # A request is answered once, so a demo that is run again needs another folder.
    folder = next(path for n in count(1) if not (path := parent / str(n)).exists())
    keys, asked = folder / "keeper", fedseal.request("south", folder)
    parcel = fedseal.issue_parcels(model, asked.file, keys, folder).copies["south"]
    copy = load_file(fedseal.unpack(parcel, asked.secret, folder / "copy").copy)
    guessed = [secrets.randbelow(2) for _ in range(BLOCKS)]
    suspects = {
        "staged": (
            "The keeper stages a leak with guessed bits, and South answers the claim",
            staged_copy(keys, asked.sha256, guessed),
        ),
        "real": (
            "South leaks its copy in 4 bits, and does not answer",
            {name: rounded(tensor, 4) for name, tensor in copy.items()},
        ),
    }
    for name, (title, weights) in suspects.items():
        suspect, claim = folder / f"{name}.safetensors", folder / f"{name}.claim"
        save_file(weights, suspect)
        filing, answers = fedseal.claim(suspect, claim, keys=keys), []
        if name == "staged":
            readings = filing.readings["south"]
            answers.append(
                fedseal.disclose(asked.secret, readings, folder / "south.disclosure").file
            )
        page = folder / f"{name}.finding.html"
        finding = fedseal.judge(
            claim,
            suspect,
            out=page,
            recipient_keys={"south": asked.public_key},
            disclosures=answers,
        )
        out.print("\n  ".join([f"{title}:", *finding.summary(), f"Finding: {page}"]) + "\n")
