"""What a finished run leaves: model files and the summary."""

from typing import Any

from fedseal.models.weights import load_weights
from fedseal.simulation.experiment import backdoor_outcome
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.evaluation import Evaluator, mean, spaced
from fedseal.simulation.experiment.parties import Parties
from fedseal.statistics import THRESHOLD, Tally
from fedseal.storage import write_weights
from fedseal.verification.verifying import verify

Row = dict[str, Any]
_CROSS_CHECKED = 100


def save_results(directory: RunDirectory, parties: Parties) -> None:
    """The global file keeps the initial head, so that it too loads with strict=True."""
    setup, server = parties.setup, parties.server
    backdoor_outcome.save_findings(directory, setup, server.half)
    load_weights(setup.model, server.weights)
    directory.save_model(directory.global_model, setup.model, setup.blueprint, setup.corpus.table)
    if setup.layout.head or server.sends_own_models:
        for client in range(len(parties.clients)):
            model = parties.model_of(client)
            own = {name: t for name, t in model.items() if t is not server.weights.get(name)}
            write_weights(directory.head(client), server.with_aliases(own))


def summarise(parties: Parties, evaluator: Evaluator, metrics: list[Row]) -> Row:
    setup, server = parties.setup, parties.server
    everyone = list(range(len(parties.clients)))
    own_mix, whole_test, each = evaluator.accuracies(everyone, setup.test)
    means, measured = evaluator.task_measures(everyone, setup.test)
    counts = evaluator.label_counts
    rows: list[Row] = [
        {
            "id": client,
            "verified": None,
            "p_value": None,
            "accuracy": each[client],
            "samples": len(setup.shares[client]),
            "uploads": 0,
            "accepted": 0,
            "labels": None if counts is None else counts[client].tolist(),
            **measured[client],
        }
        for client in everyone
    ]
    for row, name in zip(rows, setup.corpus.owner_names or ()):
        row["source"] = name
    for receipt in (receipt for line in metrics for receipt in line["uploads"]):
        rows[receipt["client"]]["uploads"] += 1
        rows[receipt["client"]]["accepted"] += receipt["accepted"]
    summary = {
        "scheme": setup.experiment.scheme.name,
        "preset": setup.experiment.scheme.preset,
        "rounds": len(metrics),
        "accuracy": own_mix if setup.layout.head else whole_test,
        "accuracy_own_mix": own_mix,
        "accuracy_global": whole_test,
        **means,
        "flagged": sorted(server.half.flagged),
        "malicious": parties.malicious,
        "registry_digest": server.digest,
        "research_keys": setup.experiment.scheme.research_keys,
        "model": setup.blueprint.model_dump(mode="json"),
        "head": list(setup.layout.head_modules),
        "classes": setup.corpus.class_names or list(map(str, range(setup.classes))),
        "recompressed": setup.corpus.recompressed,
        "own_data": setup.own_data,
        "fingerprints": server.fingerprints is not None,
    }
    if backdoors := parties.backdoors:
        summary |= backdoor_outcome.measure(backdoors, evaluator.answers, server.half, rows)
    if parties.keys:
        summary |= _verify_keys(parties, rows)
    if parties.keys and parties.keys[0].mark:
        summary |= _keys_against_models(parties)
    return summary | {"clients": rows}


def _verify_keys(parties: Parties, rows: list[Row]) -> Row:
    """Each client's verdict on its own model, as `verify` gives it to anybody."""
    model = parties.setup.model.eval()
    for row, key in zip(rows, parties.keys):
        load_weights(model, parties.model_of(row["id"]))
        verdict = verify(model, key).to_dict()
        row |= {name: verdict[name] for name in ("verified", "p_value", "match_rate")}
        if key.slice:
            row["slice_match_rate"] = verdict["slice_match_rate"]
    return {"match_rate": mean([row["match_rate"] for row in rows])}


def _keys_against_models(parties: Parties) -> Row:
    shown, all_keys = spaced(len(parties.clients), _CROSS_CHECKED), parties.keys
    keys, columns, false_claims = [all_keys[client] for client in shown], [], 0
    for owner in shown:
        model = parties.model_of(owner)
        tallies = [Tally(k.mark.matches(model), k.mark.length, 0.5) for k in keys if k.mark]
        columns.append([round(tally.rate, 3) for tally in tallies])
        # No verdict has a smaller p-value than its plain count, so the others need no check.
        near = (key for key, tally in zip(keys, tallies) if tally.p_value <= THRESHOLD)
        false_claims += sum(bool(verify(model, key)) for key in near if key.client != owner)
    rates = [list(line) for line in zip(*columns)]
    found: Row = {"keys_against_models": {"clients": shown, "rates": rates}}
    has_own_models = parties.setup.layout.head or parties.server.half.sends_own_models
    return found | ({"false_claims": false_claims} if has_own_models else {})
