"""Tracing a suspect whose weights can be read."""

from dataclasses import replace

from fedseal.errors import CannotCheck
from fedseal.evidence.suspects import Suspect
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.readings import readings_of
from fedseal.fingerprints.residuals import Unmarked
from fedseal.fingerprints.result import Leak, Trace, decide
from fedseal.fingerprints.scoring import scores_of, screened_share
from fedseal.marks.expansion import derive_secret


def trace_weights(suspect: Suspect, kept: KeeperFolder) -> Trace:
    stored = [model for model in kept.models.values() if model.stored]
    if not any(model.recipients for model in stored):
        raise CannotCheck(f"{kept.path} holds no model of which a copy was issued.")
    models = {model.marking.id: Unmarked(model.weights(), model.marking) for model in stored}
    secret_of = {name: kept.secret_of(name) for name in kept.recipients}
    secrets = {m.marking.id: {name: secret_of[name] for name in m.recipients} for m in stored}
    readings = readings_of(suspect, list(models.values()))
    screened = screened_share(list(models.values()), secrets)
    scores = scores_of(readings, secrets, screened, derive_secret(kept.secret, "screening"))

    def alone(leaks: list[Leak]) -> list[float]:
        found = []
        for model in {leak.model_id for leak in leaks}:
            named = {leak.recipient: secret_of[leak.recipient] for leak in leaks}
            found += scores_of(readings_of(suspect, [models[model]]), {model: named})
        best = {(s.recipient, s.model_id): s.z for s in sorted(found, key=lambda s: s.z)}
        return [best.get((leak.recipient, leak.model_id), 0.0) for leak in leaks]

    notes = [f"A disguise was undone first: {', '.join(readings.undone)}."] * bool(readings.undone)
    found = decide(kept, scores, notes=notes, alone=alone if len(models) > 1 else None)
    if not found.recipients:
        suspect.require_no_doubt()
        if readings.gaps or not scores:
            raise CannotCheck(next(iter(readings.gaps), "The suspect has no fingerprinted layer."))
    unchecked = list(readings.gaps)
    if screened < 1:
        unchecked.append(
            f"Recipients were screened on {screened:.1%} of the weights, and those who stood out "
            "were tested on all. A very faint fingerprint could be missed."
        )
    dropped = [r for m in kept.models.values() if not m.stored for r in m.recipients.values()]
    if dropped:
        unchecked.append(
            f"The disk budget dropped the models of rounds {min(dropped)} to {max(dropped)}, so "
            "their copies cannot be traced."
        )
    return replace(found, unchecked=tuple(unchecked))
