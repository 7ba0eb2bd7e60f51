"""Tracing copies of a model that was trained by a federation, on real images."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import cli, sample
from torch import nn
from torch.nn import functional as F

import fedseal
from fedseal import CannotCheck, Fingerprinter
from fedseal.fingerprints import scoring
from fedseal.fingerprints.carried import carried_offsets
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.history import History, history_of
from fedseal.fingerprints.readings import readings_of
from fedseal.simulation.attacks.disguise import disguised
from fedseal.suspects.opening import open_suspect

CLIENTS, ROUNDS = [f"site-{letter}" for letter in "abcd"], 4
CUSTOMERS = [f"customer-{number:02}" for number in range(60)]


def network(weights=None):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    if weights:
        model.load_state_dict(weights)
    return model


def trained(weights, part, steps=15, decay=0.05):
    model, (images, labels) = network(weights), sample()
    optimiser = torch.optim.SGD(model.parameters(), 0.1, weight_decay=decay)
    for batch in (part * 500 + torch.arange(32 * steps) % 500).split(32):
        optimiser.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
    return model.state_dict()


def mixed(*parts):
    """The sum of (coefficient, weights) pairs."""
    return {name: sum(share * weights[name] for share, weights in parts) for name in parts[0][1]}


def mean(models):
    return mixed(*((1 / len(models), weights) for weights in models))


class Federation:
    """Four clients train with heavy weight decay, and sixty customers get the result."""

    def __init__(self, folder, restores=True):
        self.folder, self.keeper = folder, Fingerprinter(folder)
        torch.manual_seed(0)
        self.models, self.copies, self.uploads = [network().state_dict()], {}, {}
        for number in range(1, ROUNDS + 1):
            sent, uploads = self.models[-1], []
            for part, name in enumerate(CLIENTS):
                self.copies[name, number] = self.keeper.issue(sent, to=name)
                upload = self.uploads[name, number] = trained(self.copies[name, number], part)
                uploads.append(self.keeper.restore(upload, name, sent) if restores else upload)
            self.models.append(mean(uploads))
        self.sold = [self.keeper.issue(self.models[-1], to=name) for name in CUSTOMERS]

    def named(self, suspect):
        return list(fedseal.trace(suspect, self.folder).recipients)


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    return Federation(tmp_path_factory.mktemp("keeper"))


def test_a_copy_names_its_recipient_round_and_share(federation):
    found = fedseal.trace(federation.copies["site-c", 2], federation.folder)
    assert found.recipients == ("site-c",) and found.conclusive and found.p_values[0] < 1e-24
    (leak,) = found.leaks
    assert leak.round == 2 and leak.share == pytest.approx(1, abs=0.05)
    assert len(found.scores) == found.keys_tried == 64
    assert "site-c: round 2, share" in str(found)


def test_a_folder_of_checkpoints_says_which_one_shows_each_recipient(federation, tmp_path):
    torch.save(federation.sold[1], tmp_path / "best.pt")
    torch.save(federation.sold[0], tmp_path / "last.pt")
    torch.save(federation.sold[0], tmp_path / "last-again.pt")
    found = fedseal.trace(tmp_path, federation.folder)
    assert found.recipients == tuple(CUSTOMERS[:2])
    assert [leak.share for leak in found.leaks] == pytest.approx([1, 1], abs=0.05)
    first, second = found.notes
    assert CUSTOMERS[0] in first and str(tmp_path / "last") in first
    assert CUSTOMERS[1] in second and str(tmp_path / "best.pt") in second


def test_unmarked_models_name_nobody(federation):
    first, *_, before, last = federation.models
    strangers = [network().state_dict(), trained(last, 5), mixed((3, before), (-2, last))]
    for suspect in [first, before, last, *strangers]:
        found = fedseal.trace(suspect, federation.folder)
        assert not found.recipients and not found.conclusive
    assert not fedseal.trace(last, federation.folder).notes


def each_matrix(weights, change):
    return {name: change(t) if t.ndim > 1 else t for name, t in weights.items()}


def low_rank(matrix):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return (left[:, :32] * values[:32]) @ right[:32]


THEFTS = {
    "tuned": lambda w: trained(w, 5, steps=100),
    "no head": lambda w: {f"backbone.{name}": t for name, t in w.items() if name[0] == "1"},
    "4 bits": lambda w: each_matrix(w, lambda t: (t / (s := t.abs().max() / 7)).round() * s),
    "pruned": lambda w: each_matrix(w, lambda t: t * (t.abs() > t.abs().quantile(0.7))),
    "low rank": lambda w: trained(each_matrix(w, low_rank), 5),
    "noise": lambda w: each_matrix(w, lambda t: t + t.std() * torch.randn_like(t)),
    "permuted": lambda w: disguised(network(w), sample()[0][:2], "3", 5).state_dict(),
}


@pytest.mark.parametrize("theft", THEFTS)
def test_the_leaker_alone_is_named_after_a_theft(federation, theft):
    assert federation.named(THEFTS[theft](federation.sold[7])) == ["customer-07"]


def test_colluders_are_all_named(federation):
    found = fedseal.trace(mean(federation.sold[:50]), federation.folder)
    assert list(found.recipients) == CUSTOMERS[:50]
    assert [leak.share for leak in found.leaks] == pytest.approx([0.02] * 50, abs=0.003)
    ten = federation.sold[:10]
    median = {name: torch.stack([w[name] for w in ten]).median(0).values for name in ten[0]}
    assert federation.named(median) == CUSTOMERS[:10]


def test_a_recipient_that_mixes_its_own_rounds_is_named_alone(federation):
    own = [federation.copies["site-b", number] for number in range(1, ROUNDS + 1)]
    found = fedseal.trace(mean(own), federation.folder)
    assert found.recipients == ("site-b",) and found.leaks[0].rounds == (1, 2, 3, 4)
    assert found.leaks[0].share == pytest.approx(1, abs=0.1)
    for suspect in (mixed((2, own[3]), (-1, own[2])), mixed((4, own[1]), (-3, own[2]))):
        assert federation.named(suspect) == ["site-b"]
    assert federation.named(federation.uploads["site-b", 2]) == ["site-b"]


def test_rounds_too_faint_alone_are_tested_together(federation, tmp_path):
    torch.manual_seed(0)
    keeper, last = Fingerprinter(tmp_path), federation.models[-1]
    rounds = [
        each_matrix(last, lambda t: t + 0.3 * t.std() * torch.randn_like(t)) for _ in range(16)
    ]
    own = mean([keeper.issue(weights, to="site-b") for weights in rounds])
    noisy = each_matrix(own, lambda t: t + 0.6 * t.std() * torch.randn_like(t))
    found = fedseal.trace(noisy, tmp_path)
    assert found.recipients == ("site-b",) and not found.conclusive
    assert len(found.leaks[0].rounds) < 3


def test_a_thief_cannot_frame_others_through_their_uploads(federation):
    """Going back from the next model, and training forward again, leaves the others' offsets."""
    before, after = federation.copies["site-a", 2], federation.copies["site-a", 3]
    suspect = mixed((1, federation.uploads["site-a", 2]), (1, before), (-1, after))
    assert federation.named(suspect) == ["site-a"]


def test_a_server_that_forgets_to_restore_accuses_no_innocent(tmp_path):
    careless = Federation(tmp_path, restores=False)
    last_round = history_of(KeeperFolder(tmp_path)).models[-2]
    carried = carried_offsets(
        careless.sold[3], last_round.weights, last_round.marking, last_round.secrets
    )
    assert min(found.z for found in carried.values()) > 6
    assert careless.named(careless.sold[3]) == ["customer-03"]
    assert careless.named(careless.models[-1]) == []


@pytest.mark.slow
def test_innocent_scores_are_standard_normal(federation):
    secrets = {str(n): n.to_bytes(32) for n in range(1000)}
    model = replace(history_of(KeeperFolder(federation.folder)).models[-1], secrets=secrets)
    reading = readings_of(open_suspect(THEFTS["tuned"](federation.sold[0])), [model]).each[0]
    z = torch.tensor([score.z for score in scoring.scores_of(reading, History((model,)), [model])])
    assert abs(z.mean()) < 0.16 and abs(z.std() - 1) < 0.12


def test_screening_finds_the_same_leakers_and_says_that_it_screened(federation, monkeypatch):
    suspect = mean(federation.sold[:2])
    whole = fedseal.trace(suspect, federation.folder)
    monkeypatch.setattr(scoring, "SCREENING_BUDGET", 1e6)
    screened = fedseal.trace(suspect, federation.folder)
    assert [leak.z for leak in screened.leaks] == pytest.approx([leak.z for leak in whole.leaks])
    assert "screened" in screened.unchecked[0] and not whole.unchecked


def test_a_research_secret_is_never_conclusive(tmp_path):
    weights = network().state_dict()
    first, second = (
        Fingerprinter(tmp_path / n, secret=bytes(32)).issue(weights, "x") for n in "ab"
    )
    found = fedseal.trace(first, tmp_path / "b")
    assert found.recipients == ("x",) and not found.conclusive and "indication" in str(found)
    assert torch.equal(first["1.weight"], second["1.weight"])


def test_one_folder_serves_two_architectures(tmp_path):
    keeper = Fingerprinter(tmp_path)
    first = keeper.issue(network().state_dict(), to="north")
    second = keeper.issue(nn.Linear(100, 100).state_dict(), to="south")
    assert fedseal.trace(first, tmp_path).recipients == ("north",)
    assert fedseal.trace(second, tmp_path).recipients == ("south",)


def test_what_cannot_be_checked_is_never_a_verdict(federation, tmp_path):
    broken = copy.deepcopy(federation.sold[0])
    broken["1.weight"][0, 0] = torch.nan
    for suspect, cause in ((broken, "NaN"), (nn.Conv2d(3, 8, 3), "another architecture")):
        with pytest.raises(CannotCheck, match=cause):
            fedseal.trace(suspect, federation.folder)
    folder = shutil.copytree(federation.folder, tmp_path / "keeper")
    save_file(federation.sold[5], list(KeeperFolder(folder).models.values())[-1].path)
    with pytest.raises(CannotCheck, match="does not match its hash"):
        fedseal.trace(federation.sold[0], folder)
    record = folder / "record.jsonl"
    record.write_text(record.read_text().replace("customer-00", "customer-99"))
    with pytest.raises(CannotCheck, match=r"record .* is damaged"):
        fedseal.trace(federation.sold[0], folder)


@pytest.mark.slow
def test_issue_and_trace_from_the_command_line(federation, tmp_path):
    save_file(federation.models[-1], model := tmp_path / "model.safetensors")
    places = ["--keys", tmp_path / "keys", "--out", tmp_path / "copies"]
    assert cli("issue", model, "--to", "north", "--to", "Süd $1$", *places).exit_code == 0
    leaked = tmp_path / "copies/Süd $1$/model.safetensors"
    assert load_file(leaked).keys() == federation.models[-1].keys()
    figure = tmp_path / "scores.png"
    found = json.loads(cli("trace", leaked, *places[:2], "--json", "--figure", figure).stdout)
    assert found["recipients"] == ["Süd $1$"] and found["conclusive"]
    assert figure.read_bytes().startswith(b"\x89PNG")
    assert "NOT TRACED" in cli("trace", model, *places[:2]).stdout
    for words, cause in [
        ([model, "--to", "x", "--frozen", "1.wieght", *places], "Did you mean '1.weight'"),
        ([model, "--to", "../up", *places], "cannot name a folder"),
        ([model, "--to", "keys", *places[:2], "--out", tmp_path], "would hold the keys"),
        ([tmp_path, "--to", "north", *places], "inside the model's folder"),
    ]:
        result = cli("issue", *words)
        assert result.exit_code == 2 and cause in result.stderr
