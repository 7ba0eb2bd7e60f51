"""What became of the clients' backdoors, and of the watermarks that took their place."""

import copy
from itertools import islice
from typing import Any

from torch import nn
from torch.optim.swa_utils import update_bn

from fedseal.evidence.queries import answering, ask_challenge, ask_environment, detection_rate
from fedseal.evidence.statistics import THRESHOLD
from fedseal.experiment.evaluation import Evaluator, mean
from fedseal.experiment.parties import Parties
from fedseal.experiment.setup import SimulationSetup
from fedseal.models.weights import device_of, load_weights, weights_of
from fedseal.schemes.sanitizer.server import SanitizerServerHalf

Row = dict[str, Any]
_REFRESHING_BATCH, _REFRESHING_STEPS = 64, 30


def _means(rows: list[Row], *names: str) -> Row:
    return {name: mean([row[name] for row in rows if row.get(name) is not None]) for name in names}


def try_backdoors(
    setup: SimulationSetup, parties: Parties, evaluator: Evaluator, rows: list[Row]
) -> Row:
    rates = evaluator.attack_success(parties.server.weights, setup.test)
    for client, rate in rates.items():
        rows[client] |= rate | {"target": parties.triggers[client].target}
    found = _means(rows, "asr", "asr_with_target", "asr_any")
    return found | {
        "asr_worst": max(rate["asr"] for rate in rates.values()),
        "asr_malicious": mean([rates[c]["asr"] for c in parties.malicious if c in rates]),
        "wdr": found["asr_with_target"],  # undefended, the watermark is the backdoor itself
    }


def query_marks(
    setup: SimulationSetup,
    server: SanitizerServerHalf,
    parties: Parties,
    evaluator: Evaluator,
    rows: list[Row],
) -> Row:
    model, unsanitised = copy.deepcopy(setup.model), copy.deepcopy(setup.model)
    load_weights(model, server.weights)
    load_weights(unsanitised, server.unsanitised)
    ask, false_claims = answering(model), 0
    for row, key in zip(rows, parties.keys):
        assert key.challenge
        tally = ask_challenge(ask, key.challenge)
        row |= {"verified": tally.p_value <= THRESHOLD, "p_value": tally.p_value}
        row |= {"match_rate": tally.rate, **ask_environment(ask, key)}
        finding = server.pipeline.findings.get(row["id"])
        row["trigger_found"] = bool(finding and finding.is_clear)
        row["recovered_target"] = key.trigger.target if key.trigger else None
        if true := parties.triggers.get(row["id"]):
            row["wdr_true_trigger"] = detection_rate(ask, key.challenge, true, true.target)
        false_claims += ask_challenge(answering(unsanitised), key.challenge).p_value <= THRESHOLD
    found = _means(rows, "match_rate", "wdr", "wdr_bare", "wdr_decoy", "wdr_true_trigger")
    found["triggers_found"] = sum(row["trigger_found"] for row in rows)
    found["targets_right"] = sum(row["recovered_target"] == row.get("target", -1) for row in rows)
    found["false_claims"] = false_claims
    if not setup.experiment.sanitizer.alters_uploads:
        right = evaluator.answers(server.unsanitised, setup.test) == setup.test.labels
        found["undefended_accuracy"] = int(right.sum()) / len(right)
        rates = list(evaluator.attack_success(server.unsanitised, setup.test).values())
        means = _means(rates, "asr", "asr_with_target", "asr_any")
        found |= {f"undefended_{name}": value for name, value in means.items()}
        if setup.layout.has_batch_norm:
            found["undefended_asr_refreshed"] = _asr_once_refreshed(unsanitised, setup, evaluator)
    return found


def _asr_once_refreshed(
    model: nn.Module, setup: SimulationSetup, evaluator: Evaluator
) -> float | None:
    """Averaged BatchNorm statistics can hide a backdoor, until any clean training replaces them."""
    assert setup.defence
    batches = setup.defence.batches(_REFRESHING_BATCH)
    whole = (images for images in islice(batches, _REFRESHING_STEPS) if len(images) > 1)
    update_bn(whole, model, device_of(model))
    rates = evaluator.attack_success(weights_of(model), setup.test)
    return mean([rate["asr"] for rate in rates.values()])
