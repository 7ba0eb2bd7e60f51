"""Each public job, with a model that is not on the CPU. test_devices.py runs this file."""

import copy
import json
import shutil
from dataclasses import replace

import answering
import flare_jobs
import flare_server
import peft
import pytest
import torch
import transformers
from flower_nodes import Grid, as_in_a_flower_run, stock_app  # noqa: F401
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg
from notary import authorities, authority  # noqa: F401
from safetensors.torch import load_file, save_file
from support import TINY, TINY_SANITIZER, assert_close, global_weights, key, run
from table_support import patients, save_sites
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fedseal
from fedseal import flower
from fedseal.devices import free_memory
from fedseal.flare import add_fingerprints
from fedseal.models.architectures import Tabular
from fedseal.simulation.attacks.catalogue import ATTACKS
from fedseal.simulation.experiment.loading import merged

SAMPLE = fedseal.sample_data().tensors
FEDERATION = {"clients": 2, "rounds": 1, "head_epochs": 1}
SMALL = merged(TINY, {"device": "auto", "federation": FEDERATION, "data.max_per_client": 20})


class Net(nn.Sequential):
    """It notes in `seen` each device that it or a copy has run on."""

    def __init__(self, device, noise=nn.Identity):
        front = nn.Conv2d(1, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), noise(), nn.Flatten()
        super().__init__(*front, nn.Linear(392, 32), nn.ReLU(), nn.Linear(32, 10))
        self.register_buffer("positions", torch.arange(4))  # whole numbers, as transformers have
        self.to(device)
        seen = set()
        self.seen = lambda: seen

    def forward(self, images):
        self.seen().add(images.device)
        return super().forward(images)


def datasets(count, size=20):
    """On the default device."""
    images, labels = (part[: count * size].to(torch.get_default_device()) for part in SAMPLE)
    return [TensorDataset(*share) for share in zip(images.split(size), labels.split(size))]


def own_data():
    test, *shares = datasets(3)
    return {"datasets": shares, "test": test}


def test_the_device_refuses_what_it_should(device):
    """The control: without it, every job might pass because nothing is ever refused."""
    own, on_cpu = torch.ones(2, 2, device=device), torch.ones(2, 2, device="cpu")
    wrong = [
        lambda: own + on_cpu,
        lambda: on_cpu[own.long()],
        lambda: own.uniform_(generator=torch.Generator()),
        own.numpy,
    ]
    if device.index:
        wrong.append(lambda: own + own.to(f"{device.type}:0"))
    if free_memory(device) is None:
        wrong.append(own.double)
    for action in wrong:
        with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|generator|float64"):
            action()


def test_a_run_stays_on_the_device_and_agrees_with_the_cpu(device, tmp_path):
    model, folder = Net(device), tmp_path / "run"
    settings = merged(SMALL, {"fingerprint.enabled": True, "aggregation.name": "fedavgm"})
    run(folder, base=settings, model=model)
    settings = merged(settings, {"federation.rounds": 2})
    run(folder, base=settings, model=model, resume=True)
    assert model.seen() == {device}
    assert json.loads((folder / "timing.json").read_text())["engine"] == "batched"

    run(tmp_path / "cpu", {"device": "cpu"}, base=settings, model=model)
    assert_close(global_weights(folder), global_weights(tmp_path / "cpu"), 0.01)

    model.load_state_dict(load_file(fedseal.export(folder, 0, tmp_path / "own.safetensors")))
    assert fedseal.verify(model, key(folder)) and not fedseal.verify(model, key(folder, 1))


def test_a_models_file_may_set_the_default_device(device, tmp_path):
    (tmp_path / "net.py").write_text(
        f"import torch\nfrom torch import nn\ntorch.set_default_device('{device}')\n"
        "layers = nn.Flatten(), nn.Linear(784, 32), nn.Linear(32, 10)\n"
        "build = lambda: nn.Sequential(*layers)\n"
    )
    summary = run(tmp_path / "run", {"model.name": f"{tmp_path}/net.py:build"}, base=SMALL)
    assert all(row["verified"] for row in summary["clients"])
    assert "cores" not in json.loads((tmp_path / "run/timing.json").read_text())["hardware"]


def test_a_random_model_with_an_own_loss_trains_the_same_twice(device, tmp_path):
    model = Net(device, lambda: nn.Sequential(nn.Dropout(0.2), nn.Dropout2d(0.2)))

    named = None if torch.get_default_device() == device else device

    def loss(scores, labels):
        """Where there is a default device, it relies on that."""
        return F.cross_entropy(scores, labels, torch.ones(10, device=named))

    for name in ("first", "second"):
        torch.rand(1, device=device)
        state = torch.get_device_module(device).get_rng_state(device)
        changes = {"federation.optimizer": "adamw"}
        run(tmp_path / name, changes, base=SMALL, model=model, loss=loss, **own_data())
        assert torch.equal(state, torch.get_device_module(device).get_rng_state(device))
    assert_close(global_weights(tmp_path / "first"), global_weights(tmp_path / "second"))


@pytest.mark.parametrize(
    "changes",
    [
        {"model.name": "resnet18", "model.width": 8, "scheme.preset": "paper"},
        {"precision": "bf16", "data.mean": [0.3], "data.std": [0.4]},
    ],
    ids=["resnet18", "bf16"],
)
def test_built_in_models_train(device, tmp_path, changes):
    small = {"data.max_per_client": 10, "data.max_test": 20, "device": str(device)}
    summary = run(tmp_path, small, changes, base=SMALL)
    assert [row["accepted"] for row in summary["clients"]] == [1, 1]


def test_attacks_run(device, tmp_path, monkeypatch):
    """Each at its first strength, without those that only train for longer than another."""
    for name, attack in list(ATTACKS.items()):
        is_repeat = name.endswith(("then tuning", "more data", "fast fine-tuning"))
        strengths = () if is_repeat and not name.startswith("low rank") else attack.strengths[:1]
        monkeypatch.setitem(ATTACKS, name, replace(attack, strengths=strengths))
    model, data = Net(device), own_data()
    run(tmp_path, {"fingerprint.enabled": True}, base=SMALL, model=model, **data)
    results = fedseal.attack(tmp_path, model=model, **data)
    verified = {row["attack"]: row["verified"] for row in results["attacks"]}
    assert verified["permutation"] and not verified["new head"]
    assert model.seen() == {device}


def test_a_table_is_learnt_and_predicted(device, tmp_path):
    changes = {"data.label": "outcome", "federation.rounds": 2, "device": str(device)}
    fedseal.run(
        save_sites(tmp_path / "sites", patients()[::2]), tmp_path / "run", overrides=changes
    )
    assert fedseal.report(tmp_path / "run").exists()
    own, unseen = fedseal.export(tmp_path / "run", 0, tmp_path / "own"), patients()[1::2]
    found = fedseal.predict(own, unseen, model=Tabular((6,), 2).to(device))
    assert (found["predicted outcome"] == unseen.outcome).mean() > 0.7
    assert found["predicted outcome"].equals(fedseal.predict(own, unseen)["predicted outcome"])


def test_a_papers_table_is_reproduced(device, tmp_path):
    cell = ["robwe", "classes:4", "50-bits", "default"]
    options = {"scale": "smoke", "overrides": {"device": str(device)}, "out": tmp_path}
    result = fedseal.reproduce("robwe-2", only=cell, **options)
    assert "robwe-2" in fedseal.paper_tables() and result.runs == 1 and not result.failures


@pytest.mark.parametrize(("preset", "server_is_on_it"), [("default", True), ("paper", False)])
def test_robwe_in_an_own_loop(device, tmp_path, preset, server_is_on_it):
    shares, models, example = datasets(2), [Net(device), Net(device)], SAMPLE[0][:2]
    assert fedseal.check_model(models[0], example, classes=10) == []
    options = {"folder": tmp_path, "preset": preset}
    keeper = fedseal.Fingerprinter(tmp_path / "keeper")
    central = Net(device if server_is_on_it else "cpu")
    server = fedseal.RobWEServer(central, example, clients=2, fingerprints=keeper, **options)
    clients = [
        fedseal.RobWEClient(own, example, invitation=server.invite(n), head_epochs=1, **options)
        for n, own in enumerate(models)
    ]
    server.register(client.commitment for client in clients)
    clients[0].train(server.broadcast(to=0), shares[0])
    images, labels = (part.to(device) for part in shares[1].tensors)
    for _ in clients[1].epochs(server.broadcast(to=1)):
        F.cross_entropy(models[1](images), labels).backward()
        torch.optim.SGD(models[1].parameters(), 0.01).step()
    for client in clients:
        server.receive(client.upload())
    assert [receipt.accepted for receipt in server.close_round()] == [True, True]
    assert models[0].seen() == models[1].seen() == {device}
    if preset == "default":  # the paper's marks take many rounds
        assert fedseal.verify(clients[1].personalised(server.broadcast(to=1)), clients[1].key_file)


@pytest.mark.usefixtures("unchecked_relearning")
def test_a_finished_model_is_sanitised_on_its_device(device):
    model, ((images, _),) = Net(device), [data.tensors for data in datasets(1, 120)]
    with torch.no_grad():
        labels = model.eval()(images.to(device)).argmax(1).cpu()
    before = model[0].weight.clone()
    fedseal.sanitize(model, torch.utils.data.TensorDataset(images, labels), relearning_steps=4)
    assert model.seen() == {device} and not torch.equal(model[0].weight, before)


@pytest.mark.usefixtures("unchecked_relearning")
def test_sanitizer_in_an_own_loop(device, tmp_path):
    model, (defence,) = Net(device), datasets(1, 100)
    steps = {"recovery_steps": 1, "relearning_steps": 4}
    sanitizer = fedseal.Sanitizer(model, defence, clients=2, folder=tmp_path, **steps)
    uploads = [Net(place).state_dict() for place in (device, "cpu")]
    assert list(sanitizer.inspect(model.state_dict(), uploads)) == [0, 1]
    before = model[0].weight.clone()
    sanitizer.finish(model)
    assert model.seen() == {device} and not torch.equal(model[0].weight, before)
    on_cpu = Net("cpu")
    on_cpu.load_state_dict(model.state_dict())
    verdicts = [fedseal.verify(own, key(tmp_path)) for own in (model, on_cpu)]
    assert verdicts[0].verified == verdicts[1].verified


@pytest.mark.usefixtures("unchecked_relearning")
def test_sanitizer_in_the_simulator(device, tmp_path):
    changes = {"device": str(device), "sanitizer.relearning_steps": 2}
    summary = run(tmp_path, TINY_SANITIZER, changes, base=SMALL)
    assert [row["accepted"] for row in summary["clients"]] == [1, 1]
    only = ["JPEG on queries", "noise on queries"]
    assert {row["attack"] for row in fedseal.attack(tmp_path, only=only)["attacks"]} == set(only)


def test_copies_are_issued_and_restored_wherever_the_weights_are(device, tmp_path):
    weights, keeper = Net(device).state_dict(), fedseal.Fingerprinter(tmp_path)
    on_cpu = {name: tensor.cpu() for name, tensor in weights.items()}
    assert keeper.calibrate(weights, lambda copy: 0.0, 0.1) > 0
    north, south = keeper.issue(weights, to="north"), keeper.issue(on_cpu, to="south")
    assert {tensor.device for tensor in north.values()} == {device}
    assert_close({n: t.cpu() for n, t in north.items()}, keeper.issue(on_cpu, to="north"), 0)
    keeper.issue(weights, to="north")
    assert_close(keeper.restore(north, "north", on_cpu), weights, 1e-6)
    mean = {n: ((t + south[n].to(device)) / 2).to(t.dtype) for n, t in north.items()}
    assert_close(keeper.restore_mean(mean, {"north": 1, "south": 1}, weights), weights, 1e-6)
    keeper.remember(weights)
    assert fedseal.trace(north, tmp_path).recipients == ("north",)
    assert not fedseal.trace(weights, tmp_path)


def test_a_leak_is_traced_claimed_and_judged(device, tmp_path, authority):  # noqa: F811
    model, keys, claim = Net(device), tmp_path / "keeper", tmp_path / "leak.claim"
    save_file(model.state_dict(), source := tmp_path / "model.safetensors")
    release = fedseal.issue(source, ["north", "south"], keys, tmp_path / "copies")
    assert fedseal.copies(keys) and fedseal.stamp(keys, authority.url)
    assert fedseal.scan([source, release.copies["south"]], keys)
    model.load_state_dict(load_file(release.copies["south"]))
    assert fedseal.claim(model, claim, keys=keys).recipients == ("south",)
    assert fedseal.judge(claim, model, out=tmp_path / "finding.html").conclusive
    assert not fedseal.judge(claim, source)


def test_a_parcel_is_delivered_and_its_leak_proved(device, tmp_path):
    model, keys, claim = Net(device), tmp_path / "keeper", tmp_path / "leak.claim"
    save_file(model.state_dict(), source := tmp_path / "model.safetensors")
    assert "fedseal request" in str(fedseal.offer(source, keys))
    asked = fedseal.request("south", tmp_path / "south")
    release = fedseal.issue_parcels(source, asked.file, keys, tmp_path / "sent")
    own = fedseal.unpack(release.copies["south"], asked.secret, tmp_path / "copy")
    model.load_state_dict(load_file(own.copy))
    assert fedseal.claim(model, claim, keys=keys).recipients == ("south",)
    finding = fedseal.judge(claim, model, recipient_keys={"south": asked.public_key})
    assert finding.conclusive and not finding.rests_on_keeper


@pytest.mark.parametrize("only_labels", [False, True], ids=["scores", "labels"])
def test_an_api_is_traced(device, tmp_path, only_labels):
    model, served = (answering.classifier().to(device) for _ in range(2))
    keeper = fedseal.Fingerprinter(tmp_path, 0.3)
    copies = [keeper.issue(model.state_dict(), to=name) for name in ("north", "south")]
    served.load_state_dict(copies[1])

    def api(rows):
        scores = served(rows.to(device))
        return scores.argmax(1) if only_labels else scores

    found = fedseal.trace(api, tmp_path, model=model, examples=answering.examples(), queries=2000)
    assert found.recipients == ("south",)


def test_a_language_model_is_traced_by_its_text(device, tmp_path):
    keys = shutil.copytree(answering.STORED / "language-keys", tmp_path / "keys")
    with torch.device("cpu"):
        model = copy.deepcopy(answering.language("north")[0]).to(device)

    def api(prompt):
        with torch.device("cpu"):
            return answering.written_by("south", prompt) | {"chat": False}

    assert fedseal.trace(api, keys, model=model, queries=24).recipients == ("south",)


def test_an_adapter_of_a_transformer_is_marked(device, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, num_labels=8, **sizes)
    adapter = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
    model = peft.get_peft_model(transformers.BertForSequenceClassification(config), adapter)
    rows = [{"input_ids": torch.randint(50, (6,)), "labels": n % 8} for n in range(16)]
    data = {"datasets": [rows[:8], rows[8:]], "test": rows}
    summary = run(tmp_path, base=SMALL, model=model.to(device), **data)
    assert all(row["verified"] for row in summary["clients"])


@pytest.mark.usefixtures("unchecked_relearning")
def test_fingerprints_and_sanitizer_on_flower(device, tmp_path):
    model, (defence, *shares) = Net(device), datasets(3, 40)
    averaging = FedAvg(fraction_evaluate=0)
    options = {"clients": 2, "folder": tmp_path, "recovery_steps": 1, "relearning_steps": 4}
    sanitizing = flower.SanitizerStrategy(averaging, model, defence, **options)
    app = flower.add_key_delivery(stock_app(lambda: Net(torch.get_default_device()), shares))
    strategy = flower.FingerprintStrategy(sanitizing, tmp_path / "keeper")
    strategy.start(Grid(app, tmp_path, nodes=2), ArrayRecord(model.state_dict()), num_rounds=1)
    assert model.seen() == {device} and key(tmp_path / "0").exists()
    assert fedseal.copies(tmp_path / "keeper")


def test_fingerprints_on_flare(device, tmp_path):
    sites = flare_jobs.Sites(wrap=lambda tensor: tensor.to(device))

    def answer(*task):
        with torch.device("cpu"):
            return sites(*task)

    with torch.device("cpu"):
        job = flare_jobs.recipe(server_expected_format="pytorch")
    add_fingerprints(job, folder=tmp_path / "keeper")
    flare_server.Job(job, tmp_path, answer).run()
    assert fedseal.trace(sites.trained["south"][-1], tmp_path / "keeper").recipients == ("south",)


def test_robwe_on_flower(device, tmp_path):
    shares, example = datasets(2), SAMPLE[0][:2]
    app = flower.robwe_client_app(
        lambda context: flower.Site(Net(device), shares[context.node_config["partition-id"]])
    )
    strategy = flower.RobWEStrategy(Net(device), example, clients=2, folder=tmp_path / "server")
    strategy.start(Grid(app, tmp_path, nodes=2), num_rounds=1)
    assert fedseal.verify(tmp_path / "0/models/client-0.safetensors", key(tmp_path / "0"))
