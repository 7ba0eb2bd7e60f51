"""What the benchmarks of tracing by queries share: a keeper of 100 recipients, and the records."""

import argparse
import hashlib
import json
import logging
import tempfile
import time
from pathlib import Path

import fedseal
from fedseal.fingerprints.writing import WritableFolder

RECIPIENTS = [f"member-{number}" for number in range(100)]


def arguments(description, **defaults):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--only", nargs="+", help="the cases whose names contain any of these")
    parser.add_argument("--out", type=Path, default=Path("runs/queries.jsonl"))
    parser.add_argument("--strength", type=float)
    for name, value in defaults.items():
        parser.add_argument(f"--{name}", type=type(value), default=value)
    return parser.parse_args()


class Trial:
    """One model with fingerprints on record. Each trace adds a line to the results."""

    def __init__(self, name, weights, seed, options):
        self.name, self.weights, self.seed, self.options = name, weights, seed, options
        self._folder = tempfile.TemporaryDirectory()
        secret = hashlib.sha256(f"{name} {seed}".encode()).digest()
        self._keeper = fedseal.Fingerprinter(self._folder.name, options.strength, secret=secret)
        self.copy(0)
        record = WritableFolder(Path(self._folder.name), None)
        with record.locked():  # the copies of the innocent need not be made
            for recipient in RECIPIENTS[1:]:
                record.add_copy(next(iter(record.models.values())), recipient)

    def copy(self, recipient):
        return self._keeper.issue(self.weights, to=RECIPIENTS[recipient])

    def wants(self, case):
        return not self.options.only or any(part in case for part in self.options.only)

    def record(self, **row):
        row = {"model": self.name, "seed": self.seed, "strength": self.options.strength, **row}
        print(json.dumps(row), flush=True)
        self.options.out.parent.mkdir(parents=True, exist_ok=True)
        with self.options.out.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def trace(self, case, suspect, leakers=1, **given):
        """The curve has the least score of a leaker, or without leakers the highest of anyone."""
        guilty, curve = RECIPIENTS[:leakers], []

        def note_look(entry):
            if isinstance(entry.args, dict):
                z = {score.recipient: score.z for score in entry.args["scores"]}
                shown = min(z[name] for name in guilty) if guilty else max(z.values())
                curve.append([entry.args["count"], round(shown, 1)])

        log, began = logging.getLogger("fedseal"), time.process_time()
        log.setLevel(logging.INFO)
        log.addFilter(note_look)
        found = fedseal.trace(suspect, self._folder.name, **given)
        log.removeFilter(note_look)
        self.record(
            case=case,
            curve=curve,
            threshold=round(found.threshold, 2),
            missed=len(set(guilty) - set(found.recipients)),
            wronged=len(set(found.recipients) - set(guilty)),
            seconds=round(time.process_time() - began, 1),
        )
