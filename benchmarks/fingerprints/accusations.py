"""Who is named in varied federations: python benchmarks/fingerprints/accusations.py FIRST COUNT

Each seed draws a federation from habits.py. Outsiders then use the server's models, and members
leak theirs. Each suspect is traced, claimed and judged, by its weights and by its answers.
"""

import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from habits import Federation, data, mixed

import fedseal
from fedseal.disputes.claims import Claim
from fedseal.disputes.leak_grounds import LeakGrounds
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.history import history_of
from fedseal.fingerprints.result import Leak, Trace

QUERIES_OF_LEAKS, QUERIES_OF_OTHERS = 2000, 250


class Hearing:
    """Counts what `trace` and `judge` say of the suspects of one federation."""

    def __init__(self, federation, folder):
        self.federation, self.claim = federation, folder / "claim"
        self.counts, self.faults, self.highest_innocent = Counter(), [], 0.0

    def examine(self, title, weights, leaker=None, must_be_named=False, methods=("weights",)):
        for method in methods:
            suspect, options = weights, {}
            if method == "queries":
                model = self.federation.network(weights)
                suspect = lambda inputs, model=model: model(inputs).softmax(1)  # noqa: E731
                options = {"model": self.federation.network(), "examples": data()[0][:8]}
                options["queries"] = QUERIES_OF_LEAKS if must_be_named else QUERIES_OF_OTHERS
            found = fedseal.trace(suspect, self.federation.folder, **options)
            judged = self._judged(suspect, options, found)
            # Where the record lacks the aggregate, a high score is withheld and not explained.
            if self.federation.ending != "unrecorded":
                innocents = (z for name, z in found.scores.items() if name != leaker)
                self.highest_innocent = max([self.highest_innocent, *innocents])
            self.counts[f"{method}: suspects"] += 1
            self.counts[f"{method}: undecided"] += bool(found.undecided)
            self.counts[f"{method}: leaks of a last copy"] += must_be_named
            for test, named in (("trace", found.recipients), ("judge", judged)):
                if set(named) - {leaker}:
                    self._fault(f"{method}, {test}: an innocent is named", title, found)
                if must_be_named and leaker not in named:
                    self._fault(f"{method}, {test}: the leaker is missed", title, found)

    def _fault(self, kind, title, found):
        self.counts[kind] += 1
        self.faults.append(f"{kind} in {title}. {found}")

    def _judged(self, suspect, options, found):
        if found:
            if not fedseal.claim(suspect, self.claim, keys=self.federation.folder, **options):
                return ()
        elif found.undecided:
            return ()
        else:
            self._accuse_everybody(suspect)
        return fedseal.judge([self.claim], suspect, **options).rulings[0].outcome.recipients

    def _accuse_everybody(self, suspect):
        """A keeper ignores `trace`, and claims against all members with its whole record."""
        keeper = KeeperFolder(self.federation.folder)
        models = history_of(keeper).models
        last = {name: model for model in models for name in model.rounds}
        leaks = [Leak(n, m.rounds[n], m.marking.id, 0, 1, None, ()) for n, m in last.items()]
        grounds = LeakGrounds.of(Trace.of(leaks, "weights", {}, 0, 1), leaks, models, True)
        claim = Claim(version=2, claimant=keeper.public_key, made="", suspect="", grounds=grounds)
        claim.signed(keeper.secret).save(self.claim, {m.marking.sha256: m.weights for m in models})


def pruned(weights):
    return {n: t * (t.abs() > t.abs().median()) if t.ndim > 1 else t for n, t in weights.items()}


def hear(seed, methods=("weights", "queries")):
    with tempfile.TemporaryDirectory() as temporary:
        federation = Federation(seed, Path(temporary, "keeper"))
        hearing, draw = Hearing(federation, Path(temporary)), federation.draw
        final, tuned = federation.final, federation.tuned
        hearing.examine("an outsider's tuned final model", tuned(final), methods=methods)
        hearing.examine("the final model", final)
        recorded = federation.models[: -1 if federation.ending == "unrecorded" else None]
        place = draw.randrange(len(recorded) - 1)
        hearing.examine("a tuned earlier model", tuned(recorded[place]))
        steps = draw.choice([-3, 2, 3, 6])
        extrapolated = mixed((1 - steps, recorded[place]), (steps, recorded[place + 1]))
        hearing.examine("an extrapolated model", tuned(extrapolated))
        name, upload = draw.choice(federation.uploads)
        hearing.examine("a member's upload", upload, name)
        name, copy = draw.choice(sorted(federation.last_copies.items()))
        is_last = federation.ending != "remembered"  # else its uploads are in a later model
        hearing.examine("a last copy", copy, name, is_last, methods)
        if federation.ending == "issued":
            hearing.examine("a last copy, tuned", tuned(copy), name, True)
            hearing.examine("a last copy, pruned and tuned", tuned(pruned(copy)), name, True)
        if federation.reissues:
            copy = federation.reissued_copy("newcomer")
            hearing.examine("a re-issued model", copy, "newcomer", True, methods)
    return hearing


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("fedseal").setLevel(logging.ERROR)
    first, count = map(int, sys.argv[1:])
    totals, highest = Counter(), 0.0
    for number in range(first, first + count):
        heard = hear(number)
        totals.update(heard.counts)
        highest = max(highest, heard.highest_innocent)
        print(f"seed {number}: innocents up to {heard.highest_innocent:.1f}", flush=True)
        for fault in heard.faults:
            print(f"  {fault}", flush=True)
    print(f"{count} federations. With a whole record, innocents score up to {highest:.1f}")
    for kind, total in sorted(totals.items()):
        print(f"{kind}: {total}")
