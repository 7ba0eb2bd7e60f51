"""What a finished run leaves: model files and the summary."""

from typing import Any

from fedseal.evidence.registry import Registry
from fedseal.evidence.statistics import THRESHOLD, Tally
from fedseal.experiment import backdoor_outcome
from fedseal.experiment.backdoors import save_trigger
from fedseal.experiment.directory import RunDirectory
from fedseal.experiment.evaluation import Evaluator, mean, spaced
from fedseal.experiment.parties import Parties
from fedseal.experiment.setup import SimulationSetup
from fedseal.models.weights import aliases_of, load_weights
from fedseal.schemes.sanitizer.server import SanitizerServerHalf
from fedseal.storage import tensors_to_bytes, write_atomically

Row = dict[str, Any]
_CROSS_CHECKED = 100


def save_results(directory: RunDirectory, setup: SimulationSetup, parties: Parties) -> None:
    """The global file keeps the initial head, so that it too loads with strict=True."""
    model, layout = setup.model, setup.layout
    if isinstance(parties.server, SanitizerServerHalf):
        for client, finding in parties.server.pipeline.findings.items():
            save_trigger(directory.trigger(client, recovered=True), finding.trigger)
        for key in parties.keys:
            key.save(directory.key(key.client))
        load_weights(model, parties.server.unsanitised)
        directory.save_model(directory.undefended_model, model, setup.blueprint)
    load_weights(model, parties.server.weights)
    directory.save_model(directory.global_model, model, setup.blueprint)
    if layout.head:
        aliases = {name: first for name, first in aliases_of(model).items() if first in layout.head}
        for client, half in enumerate(parties.clients):
            head = half.private_weights()
            content = tensors_to_bytes(
                head | {name: head[first] for name, first in aliases.items()}, {}
            )
            write_atomically(directory.head(client), content, secret=True)


def summarise(
    setup: SimulationSetup,
    parties: Parties,
    evaluator: Evaluator,
    registry: Registry | None,
    metrics: list[Row],
) -> Row:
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
        "flagged": sorted(parties.server.flagged),
        "malicious": parties.malicious,
        "registry_digest": registry.digest if registry else None,
        "research_keys": setup.experiment.scheme.research_keys,
        "model": setup.blueprint.model_dump(mode="json"),
        "head": list(setup.layout.head_modules),
        "classes": setup.corpus.class_names or list(map(str, range(setup.classes))),
        "recompressed": setup.corpus.recompressed,
        "own_data": setup.own_data,
    }
    if parties.keys and parties.keys[0].mark:
        summary |= _read_marks(parties, evaluator, rows)
    server, backdoors = parties.server, parties.backdoors
    if backdoors:
        summary |= backdoor_outcome.try_backdoors(
            backdoors, evaluator.answers, server.weights, rows
        )
    if backdoors and isinstance(server, SanitizerServerHalf):
        summary |= backdoor_outcome.query_marks(
            backdoors, evaluator.answers, server.weights, server.unsanitised, server.pipeline, rows
        )
    return summary | {"clients": rows}


def _read_marks(parties: Parties, evaluator: Evaluator, rows: list[Row]) -> Row:
    marks = [key.mark for key in parties.keys if key.mark]
    for row, key, mark in zip(rows, parties.keys, marks):
        model = evaluator.model_of(row["id"])
        tally = Tally(mark.matches(model), mark.length, 0.5)
        row |= {"verified": tally.p_value <= THRESHOLD, "p_value": tally.p_value}
        row["match_rate"] = tally.rate
        if key.slice:
            row["slice_match_rate"] = key.slice.match_rate(model)
    shown = spaced(len(rows), _CROSS_CHECKED)
    models = [evaluator.model_of(client) for client in shown]
    tallies = [
        [Tally(marks[client].matches(model), marks[client].length, 0.5) for model in models]
        for client in shown
    ]
    found: Row = {
        "match_rate": mean([row["match_rate"] for row in rows]),
        "keys_against_models": {
            "clients": shown,
            "rates": [[round(tally.rate, 3) for tally in line] for line in tallies],
        },
    }
    if parties.clients[0].private_weights():
        found["false_claims"] = sum(
            tally.p_value <= THRESHOLD
            for key, line in enumerate(tallies)
            for tally in line[:key] + line[key + 1 :]
        )
    return found
