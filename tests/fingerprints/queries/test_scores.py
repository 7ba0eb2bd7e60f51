"""Tracing a classifier, trained on real images, by the numbers that it answers with."""

import copy
import json
import shutil
from http.server import BaseHTTPRequestHandler

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import cli, sample, serving
from torch import nn
from torch.nn import functional as F

import fedseal
from fedseal import CannotCheck, Fingerprinter
from fedseal.fingerprints.correlation import chance_of
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.queries import evidence, score_inquiry

NAMES = [f"site-{number:02}" for number in range(20)]


def images():
    return F.avg_pool2d(sample()[0], 2)


def network(weights=None):
    model = nn.Sequential(nn.Flatten(), nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 10))
    if weights:
        model.load_state_dict(weights)
    return model


def trained(model, steps, rate=0.2):
    model, inputs, labels = copy.deepcopy(model), images(), sample()[1]
    for batch in torch.randint(len(inputs), (steps, 32)):
        slopes = torch.autograd.grad(
            F.cross_entropy(model(inputs[batch]), labels[batch]), list(model.parameters())
        )
        for parameter, slope in zip(model.parameters(), slopes):
            parameter.data -= rate * slope
    return model


def function(model, change=lambda scores: scores):
    return lambda inputs: change(model(inputs))


class Counted:
    """A suspect that keeps what it was asked, and fails after `limit` inputs."""

    def __init__(self, answer, limit=np.inf):
        self.answer, self.limit, self.asked = answer, limit, torch.empty(0, 1, 14, 14)

    def __call__(self, inputs):
        if len(self.asked) >= self.limit:
            raise ConnectionError("the server went away")
        self.asked = torch.cat([self.asked, inputs])
        return self.answer(inputs)


class Issued:
    def __init__(self, folder, model, examples, strength=None):
        self.folder, self.model, self.examples = folder, model, examples
        keeper = Fingerprinter(folder, strength)
        self.weights = [keeper.issue(model.state_dict(), to=name) for name in NAMES]

    def copy(self, *numbers):
        model, parts = copy.deepcopy(self.model), [self.weights[n] for n in numbers]
        model.load_state_dict({key: sum(p[key] for p in parts) / len(parts) for key in parts[0]})
        return model

    def trace(self, suspect, **more):
        given = {"model": self.model, "examples": self.examples, "queries": 250} | more
        return fedseal.trace(suspect, self.folder, **given)


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    torch.manual_seed(0)
    return Issued(tmp_path_factory.mktemp("keys"), trained(network(), 300), images()[:4])


def best_three(scores):
    chances, classes = scores.softmax(1).topk(3)
    return {"classes": classes, "chances": chances}


FORMS = {
    "logits": lambda scores: scores,
    "probabilities": lambda scores: scores.softmax(1).numpy(),
    "log-probabilities": lambda scores: scores.log_softmax(1),
    "rounded": lambda scores: scores.softmax(1).round(decimals=2).tolist(),
    "best three": best_three,
    "with a temperature": lambda scores: (scores / 3).softmax(1),
    "in other units": lambda scores: 40 * scores + 7,
    "sigmoids": lambda scores: scores.sigmoid(),
    "unit length": F.normalize,
    "beside a label": lambda scores: (scores.argmax(1), scores.softmax(1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_scores_of_any_form_name_the_leaker(issued, form):
    found = issued.trace(function(issued.copy(3), FORMS[form]))
    assert (found.recipients, found.method) == ((NAMES[3],), "scores")


@pytest.mark.slow
def test_labels_name_the_leaker_and_not_the_unmarked_model(issued):
    def labelling(model):
        return function(model, lambda scores: scores.argmax(1))

    found = issued.trace(labelling(issued.copy(5)), queries=500)
    assert (found.recipients, found.method) == ((NAMES[5],), "labels")
    assert issued.trace(labelling(issued.model)).recipients == ()


def test_all_colluders_are_named(issued):
    assert issued.trace(function(issued.copy(1, 2, 3, 4)), queries=1000).recipients == (
        *NAMES[1:5],
    )


@pytest.mark.parametrize("change", ["new head", "tuned"])
def test_a_changed_copy_is_traced_and_the_unmarked_model_changed_alike_is_not(issued, change):
    def changed(model):
        torch.manual_seed(1)
        if change == "tuned":
            return function(trained(model, 50, 0.05))
        return function(nn.Sequential(*model[:-1], nn.Linear(64, 7)))

    assert issued.trace(changed(issued.copy(7)), queries=500).recipients == (NAMES[7],)
    control = issued.trace(changed(issued.model))
    assert control.recipients == () and not control.conclusive


def test_innocents_scores_are_standard_normal(issued):
    """The suspect is a real copy, so the direction is as far from random as it gets."""
    kept = KeeperFolder(issued.folder)
    (model,) = kept.models.values()
    direction = {
        n: (issued.weights[0][n] / model.weights()[n] - 1).flatten() for n in model.marking.scales
    }
    secrets = {str(number): bytes([number % 256, number // 256] * 16) for number in range(400)}
    z = np.array(list(evidence.z_scores(direction, model.marking, secrets).values()))
    assert abs(z.mean()) < 0.25 and 0.82 < z.std() < 1.18
    secrets["leaker"] = kept.secret_of(NAMES[0])
    whole, screened = (
        evidence.z_scores(direction, model.marking, secrets, budget)
        for budget in (None, 401 * 4096)
    )
    assert screened["leaker"] == pytest.approx(whole["leaker"]) and whole["leaker"] > 10


def test_an_unrelated_model_names_nobody_and_the_note_says_why(issued):
    torch.manual_seed(2)
    found = issued.trace(function(network()))
    assert found.recipients == () and "unlike the unmarked model" in str(found)


def test_it_stops_early_and_pays_for_the_looks_that_it_did_not_take(issued):
    suspect = Counted(issued.copy(0))
    found = issued.trace(suspect, queries=2000)
    assert len(suspect.asked) == 125 and found.conclusive
    assert found.tries == 2 * 5 * len(NAMES)  # of either sign, at 125, 250, 500, 1000 and 2000
    assert found.p_values[0] == pytest.approx(found.tries * chance_of(found.leaks[0].z), abs=0)


def with_scores(issued, monkeypatch, series, **more):
    """Traces as if one recipient had these scores in turn. The usual count is 250."""
    scores, suspect = iter(series), Counted(issued.model)
    monkeypatch.setitem(score_inquiry._DEFAULT_QUERIES, "scores", 250)
    monkeypatch.setattr(evidence, "z_scores", lambda *_: {NAMES[0]: next(scores), NAMES[1]: 1.0})
    return issued.trace(suspect, **more), len(suspect.asked)


@pytest.mark.parametrize(
    ("series", "advice"),
    [
        ([3.0, 4.5], "are likely to help: about 550"),
        ([3.8, 4.5], "are likely to help: about 1300"),
        ([4.4, 4.5], "stopped growing: it was 4.4 after 125 queries, and is 4.5 after 250"),
        ([1.0, 2.0], "no score stands out"),
    ],
)
def test_the_advice_follows_how_a_score_has_grown(issued, monkeypatch, series, advice):
    assert advice in str(with_scores(issued, monkeypatch, series)[0])


@pytest.mark.parametrize(
    ("series", "cap", "asked"),
    [([2.5, 3.5, 13], None, 500), ([2.5, 3.5], 250, 250), ([4, 4], None, 250), ([1, 2], None, 250)],
    ids=["rising", "capped", "level", "chance"],
)
def test_without_a_cap_asking_goes_on_while_a_score_rises(issued, monkeypatch, series, cap, asked):
    found, sent = with_scores(issued, monkeypatch, series, queries=cap)
    assert sent == asked and bool(found) == (asked == 500)
    assert found.tries == 2 * (2 if cap else 6) * len(NAMES)  # up to 16 times the usual count


@pytest.mark.parametrize("change", [FORMS["logits"], lambda scores: scores.argmax(1)])
def test_queries_keep_to_the_cap_and_do_not_depend_on_any_secret(issued, tmp_path, change):
    asked = []
    for folder in (issued.folder, Issued(tmp_path, issued.model, None).folder):
        suspect = Counted(function(issued.copy(0), change))
        fedseal.trace(suspect, folder, model=issued.model, examples=issued.examples, queries=70)
        asked.append(suspect.asked)
    assert len(asked[0]) == 70 and torch.equal(*asked)
    assert asked[0].min() == 0 and asked[0].max() == 1


def test_a_stopped_trace_goes_on_and_can_be_checked_offline(issued, tmp_path):
    shutil.copytree(issued.folder, tmp_path / "keys", ignore=shutil.ignore_patterns("answers"))
    given = {"keys": tmp_path / "keys", "model": issued.model, "examples": issued.examples}
    with pytest.raises(CannotCheck, match="went away"):
        fedseal.trace(Counted(issued.copy(2), limit=96), **given)
    other, again = Counted(issued.copy(9)), Counted(issued.copy(2))
    assert fedseal.trace(other, **given).recipients == (NAMES[9],)
    assert len(other.asked) == 4 + 125  # it is not the suspect whose answers were saved
    live = fedseal.trace(again, **given)
    assert live.recipients == (NAMES[2],) and live.conclusive and len(again.asked) == 4 + 125 - 96
    saved = min((tmp_path / "keys" / "answers").iterdir())
    offline = fedseal.trace(saved, tmp_path / "keys", model=issued.model)
    assert offline.leaks[0].z == pytest.approx(live.leaks[0].z) and not offline.conclusive
    with pytest.raises(CannotCheck, match="no longer answers"):
        fedseal.trace(other, answers=saved, **given)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda inputs: "busy", "did not answer"),
        (lambda inputs: torch.full((len(inputs), 10), torch.nan), "NaN"),
        (lambda inputs: torch.full((len(inputs), 10), 0.1), "same scores"),
        (lambda inputs: torch.zeros(len(inputs), 10), "same scores"),
        (lambda inputs: torch.ones(len(inputs), dtype=torch.long), "one label"),
        (lambda inputs: torch.arange(len(inputs)), "not class numbers"),
        (lambda inputs: torch.rand(len(inputs), 10 + (len(inputs) < 32)), "changed their form"),
    ],
)
def test_wrong_replies_are_no_answer(issued, answer, cause):
    with pytest.raises(CannotCheck, match=cause):
        issued.trace(answer)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"model": None}, "--model"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(196, 10))}, "architecture"),
        ({"examples": None}, "--examples"),
        ({"examples": torch.zeros(1, 1, 28, 28)}, "failed on float32 inputs"),
        ({"queries": 0}, "whole number"),
    ],
)
def test_wrong_arguments_cost_no_query(issued, given, cause):
    suspect = Counted(issued.copy(0))
    with pytest.raises(CannotCheck, match=cause):
        issued.trace(suspect, **given)
    assert len(suspect.asked) == 0


def test_a_disguise_that_hides_the_weights_leaves_the_answers(issued):
    leaked = issued.copy(11)
    mix = torch.linalg.qr(torch.randn(196, 196))[0]
    disguised = nn.Sequential(leaked[0], nn.Linear(196, 196, bias=False), *leaked[1:])
    disguised[1].weight.data, leaked[1].weight.data = mix, leaked[1].weight.data @ mix.T
    leaked[3].weight.data = leaked[3].weight.data.repeat(2, 1)
    leaked[3].bias.data = leaked[3].bias.data.repeat(2)
    disguised.append(nn.AdaptiveAvgPool1d(20)).register_forward_hook(lambda *call: call[2][:, :10])
    found = issued.trace(disguised)
    assert (found.recipients, found.method) == ((NAMES[11],), "scores")


@pytest.mark.parametrize("is_large", [False, True])
def test_a_regression_on_rows_of_two_kinds(tmp_path, monkeypatch, is_large):
    class Regression(nn.Module):
        def __init__(self):
            super().__init__()
            self.category, self.first = nn.Embedding(30, 16), nn.Linear(64, 64)
            self.last = nn.Linear(64, 1)

        def forward(self, numbers, category):
            return self.last(self.first(torch.cat([numbers, self.category(category)], 1)).relu())

    monkeypatch.setattr(score_inquiry, "_LARGE_MODEL", 0 if is_large else 10**6)
    torch.manual_seed(0)
    rows = Issued(tmp_path, Regression(), (torch.randn(30, 48), torch.arange(30)))
    assert rows.trace(rows.copy(6).forward).recipients == (NAMES[6],)
    assert rows.trace(rows.model.forward, queries=64).recipients == ()


@pytest.mark.slow
def test_the_round_is_found_and_uploaders_are_not_blamed_for_later_models(tmp_path, monkeypatch):
    torch.manual_seed(0)
    keeper, models, copies = (
        Fingerprinter(tmp_path, 0.3),
        [trained(network(), 100).state_dict()],
        [],
    )
    for _ in range(3):
        sent = models[-1]
        copies.append(keeper.issue(sent, to="thief"))
        # The worst case: the only upload is never restored.
        models.append(trained(network(keeper.issue(sent, to="honest")), 5, 0.05).state_dict())
        keeper.remember(models[-1])

    def traced(weights):
        given = {"model": network(), "examples": images()[:4], "queries": 125}
        return fedseal.trace(function(network(weights)), tmp_path, **given)

    assert [(leak.recipient, leak.round) for leak in traced(copies[1]).leaks] == [("thief", 2)]
    backwards = {name: 2 * models[0][name] - models[1][name] for name in models[0]}
    assert traced(backwards).recipients == ()
    monkeypatch.setattr(evidence, "WORTH_CHECKING", np.inf)
    assert traced(backwards).recipients == ("honest",)


@pytest.mark.slow
def test_the_command_asks_an_inference_server(issued, tmp_path):
    leaked, state = issued.copy(4), {"status": 200}

    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        def do_POST(self):
            given = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"][0]
            scores = leaked(torch.tensor(given["data"]).view(given["shape"])).softmax(1)
            output = {"name": "p", "shape": list(scores.shape), "data": scores.flatten().tolist()}
            self.send_response(state["status"])
            self.end_headers()
            self.wfile.write(json.dumps({"outputs": [output]}).encode())

    code = "Sequential(Flatten(), Linear(196, 64), ReLU(), Linear(64, 10))"
    (tmp_path / "net.py").write_text(f"from torch.nn import *\ndef build(): return {code}\n")
    save_file({"inputs": issued.examples}, tmp_path / "examples.safetensors")
    flags = ["--keys", issued.folder, "--model", f"{tmp_path}/net.py:build", "--json"]
    flags += ["--examples", tmp_path / "examples.safetensors", "--queries", 200]
    with serving(Server) as url:
        result = cli("trace", f"{url}/v2/models/leaked", *flags)
        assert json.loads(result.stdout)["recipients"] == [NAMES[4]]
        assert "125 queries: the highest score is" in result.stderr
        state["status"] = 403
        result = cli("trace", f"{url}/v2/models/leaked", *flags)
        assert result.exit_code == 2 and "COULD NOT CHECK" in result.stderr
