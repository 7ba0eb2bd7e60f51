"""What became of the clients' backdoors, and of the watermarks that took their place."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from fedseal.data.examples import Examples
from fedseal.federation.server_half import ServerHalf
from fedseal.models.copying import copy_model
from fedseal.models.weights import Weights, device_of, load_weights, weights_of
from fedseal.schemes.sanitizer.pipeline import SanitizerPipeline
from fedseal.schemes.sanitizer.server_half import SanitizerServerHalf
from fedseal.simulation.experiment.backdoors import Backdoors
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.setup import SimulationSetup
from fedseal.statistics import THRESHOLD
from fedseal.watermarks.queries import answering, ask_challenge, ask_environment, detection_rate
from fedseal.watermarks.trigger_files import save_trigger

Row = dict[str, Any]
AnswersOf = Callable[[Weights, Examples], Tensor]
"""The class that the model with these weights gives to each example."""
_RATES = "asr", "asr_with_target", "asr_any"
_REFRESHING_BATCH, _REFRESHING_STEPS = 64, 30
_CURVE_EXAMPLES, _CURVE_TRIGGERS = 100, 20


def _means(rows: list[Row], *names: str) -> Row:
    values = {name: [row[name] for row in rows if row.get(name) is not None] for name in names}
    return {name: fmean(own) if own else None for name, own in values.items()}


def after_round(backdoors: Backdoors, answers: AnswersOf, weights: Weights) -> Row:
    """A quick estimate of attack success, for a round's line of metrics."""
    test = backdoors.setup.test.first(_CURVE_EXAMPLES)
    rates = backdoors.attack_success(partial(answers, weights), test, _CURVE_TRIGGERS)
    return _means(rates, "asr") if rates else {}


def save_findings(directory: RunDirectory, setup: SimulationSetup, server: ServerHalf) -> None:
    """If the server removed backdoors: the triggers that it found, and the model as it was."""
    if isinstance(server, SanitizerServerHalf):
        for client, finding in server.pipeline.findings.items():
            save_trigger(directory.trigger(client, recovered=True), finding.trigger)
        load_weights(setup.model, server.unsanitised)
        directory.save_model(directory.undefended_model, setup.model, setup.blueprint)


def measure(backdoors: Backdoors, answers: AnswersOf, server: ServerHalf, rows: list[Row]) -> Row:
    """The summary's entries on the backdoors and, if the server removed them, on its work."""
    found = try_backdoors(backdoors, answers, server.weights, rows)
    if isinstance(server, SanitizerServerHalf):
        models = server.weights, server.unsanitised
        found |= query_marks(backdoors, answers, *models, server.pipeline, rows)
    return found


def try_backdoors(
    backdoors: Backdoors, answers: AnswersOf, weights: Weights, rows: list[Row]
) -> Row:
    """The summary's entries on attack success. A client's row gets those of its strongest."""
    rates = backdoors.attack_success(partial(answers, weights), backdoors.setup.test)
    if not rates:
        return {}
    for rate in sorted(rates, key=lambda rate: rate["asr"]):
        rows[rate["client"]] |= {name: rate[name] for name in (*_RATES, "target")}
    malicious = [rate for rate in rates if rate["client"] in backdoors.malicious]
    found = _means(rates, *_RATES)
    return found | {
        "asr_worst": max(rate["asr"] for rate in rates),
        "asr_malicious": _means(malicious, "asr")["asr"],
        "wdr": found["asr_with_target"],  # undefended, the watermark is the backdoor itself
        "backdoors": [{n: rate[n] for n in ("client", "target", "asr")} for rate in rates],
    }


def query_marks(
    backdoors: Backdoors,
    answers: AnswersOf,
    weights: Weights,
    unsanitised: Weights,
    pipeline: SanitizerPipeline,
    rows: list[Row],
) -> Row:
    """The summary's entries on Sanitizer's keys and findings, and on the model before them."""
    setup = backdoors.setup
    ask, ask_before = (answering(_model_with(setup, own)) for own in (weights, unsanitised))
    false_claims = targets_right = 0
    for row, key in zip(rows, pipeline.keys):
        assert key.challenge
        if key.challenge and key.trigger:
            rates = ask_environment(ask, key.challenge, key.trigger, key.decoy)
            row |= {name: rate for name, rate in vars(rates).items() if rate is not None}
        finding = pipeline.findings.get(row["id"])
        row["trigger_found"] = bool(finding and finding.is_reported)
        row["recovered_target"] = key.trigger.target if key.trigger else None
        if planted := backdoors.triggers.get(row["id"]):
            true = max(planted, key=lambda trigger: trigger.target == row["recovered_target"])
            row["wdr_true_trigger"] = detection_rate(ask, key.challenge, true.stamp, true.target)
            targets_right += true.target == row["recovered_target"]
        false_claims += ask_challenge(ask_before, key.challenge).p_value <= THRESHOLD
    found = _means(rows, "wdr", "wdr_bare", "wdr_decoy", "wdr_true_trigger")
    found["triggers_found"] = sum(row["trigger_found"] for row in rows)
    found |= {"targets_right": targets_right, "false_claims": false_claims}
    if remaining := pipeline.remaining_backdoor:
        found["fresh_search"] = remaining.to_dict()
    if not setup.experiment.sanitizer.alters_uploads:
        found |= _undefended(backdoors, answers, unsanitised)
    return found


def _undefended(backdoors: Backdoors, answers: AnswersOf, weights: Weights) -> Row:
    setup = backdoors.setup
    right = answers(weights, setup.test) == setup.test.labels
    rates = backdoors.attack_success(partial(answers, weights), setup.test)
    found = {"accuracy": int(right.sum()) / len(right), **_means(rates, *_RATES)}
    found["asr_each"] = [rate["asr"] for rate in rates]
    if setup.layout.has_batch_norm:
        fresh = with_fresh_statistics(setup, weights)
        rates = backdoors.attack_success(partial(answers, fresh), setup.test)
        found["asr_refreshed"] = _means(rates, "asr")["asr"]
        found["asr_each_refreshed"] = [rate["asr"] for rate in rates]
    return {f"undefended_{name}": value for name, value in found.items()}


def _model_with(setup: SimulationSetup, weights: Weights) -> nn.Module:
    model = copy_model(setup.model)
    load_weights(model, weights)
    return model


def with_fresh_statistics(setup: SimulationSetup, weights: Weights) -> Weights:
    """Averaged BatchNorm statistics can hide a backdoor, until any clean training replaces them."""
    assert setup.defence
    model, batches = _model_with(setup, weights), setup.defence.batches(_REFRESHING_BATCH)
    whole = (images for images in islice(batches, _REFRESHING_STEPS) if len(images) > 1)
    update_bn(whole, model, device_of(model))
    return weights_of(model)
