"""Every scheme runs, resumes and verifies through every driver. So does one made in this file."""

import pytest
import torch
from flower_nodes import Grid, as_in_a_flower_run, stock_app  # noqa: F401
from safetensors.torch import load_file
from support import run, sample, shares
from torch import nn

import fedseal
from fedseal.federation.client_loop import ClientLoop
from fedseal.federation.exchange import exchange_for
from fedseal.federation.invitation import Acceptance
from fedseal.federation.opening import open_server
from fedseal.federation.scheme import Scheme
from fedseal.federation.server_half import ServerHalf
from fedseal.flower import FingerprintStrategy, Site, add_key_delivery, robwe_client_app
from fedseal.flower.strategy import SchemeStrategy
from fedseal.registry.keys import Key, bare_server_key
from fedseal.registry.registry import load_registry
from fedseal.schemes.catalogue import SCHEMES
from fedseal.settings import Settings
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.watermarks.placement import private_mark


class ToySettings(Settings):
    bits: int = 40


class ToyServer(ServerHalf):
    def __init__(self, inputs, keys):
        super().__init__(inputs.body(), inputs.rules())
        self._keys = keys

    def model_for(self, client):
        own = dict(self.weights)
        self._keys[client].mark.project(own)
        return own


class Toy(Scheme):
    """The server puts each client's mark in the model that it sends to that client."""

    name = section = "toy"
    settings_type, issues_keys = ToySettings, True

    def server_key(self, inputs, stored):
        return bare_server_key(self.name, inputs.secrets)

    def issued_key(self, inputs, server, client):
        secret, research = inputs.secrets.recall(client)
        layer = dict([next(iter(inputs.layout.trained.items()))])
        mark = private_mark(secret, layer, inputs.settings.bits, 0.5)
        facts = {"federation": server.federation, "research": research}
        return Key(scheme=self.name, client=client, secret=secret, mark=mark, **facts)

    def server_half(self, inputs, key, issued):
        return ToyServer(inputs, issued)


DATA = shares([300, 300, 300])
*DATASETS, DEFENCE = DATA["datasets"]
EXAMPLE = sample()[0][:2]
EPOCHS = {"head_epochs": 1}
SGD = {"batch_size": 10, "lr": 0.05}
MARKED, PERSONAL_MARKS = {"toy", "robwe", "sanitizer", "fedipr"}, {"toy", "robwe"}


@pytest.fixture(autouse=True)
def _with_the_toy(monkeypatch):
    monkeypatch.setitem(SCHEMES, "toy", Toy())


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def settings_of(name, rounds):
    return {
        "toy": {"bits": 50},
        "fedipr": {"bits": 40},
        "sanitizer": {"recovery_steps": 1, "relearning_steps": 1 if rounds == 1 else 400},
    }.get(name, {})


def simulated(name, folder, rounds, fingerprints):
    scheme, home = SCHEMES[name], RunDirectory(folder / "server")
    experiment = {
        "scheme.name": name,
        "data.max_per_client": None,
        "federation": {"clients": 2, "rounds": rounds, "local_epochs": 1, **EPOCHS, **SGD},
        "fingerprint.enabled": fingerprints,
        "triggers.without": 1.0,
        **{f"{scheme.section}.{n}": value for n, value in settings_of(name, rounds).items()},
    }
    own = {"model": build(), "datasets": DATASETS, "test": DATA["test"]}
    summary = run(home.path, experiment, resume=rounds > 1, **own)
    if rounds > 1:
        assert [row["verified"] for row in summary["clients"]] == [name in MARKED or None] * 2
    return [(home.personalised(client)[0], home.key(client)) for client in range(2)]


def server_of(name, folder, rounds):
    options = {"clients": 2, "folder": folder / "server", "resume": rounds > 1, "defence": DEFENCE}
    return open_server(
        SCHEMES[name], build(), EXAMPLE, **options, settings=settings_of(name, rounds)
    )


def in_a_loop(name, folder, rounds, fingerprints):
    server = server_of(name, folder, rounds)
    if fingerprints:
        server.use_fingerprints(fedseal.Fingerprinter(folder / "server/keys/fingerprints"))
    clients = [
        ClientLoop(
            server.scheme,
            build(),
            EXAMPLE,
            invitation=invitation,
            folder=folder / str(at),
            **EPOCHS,
        )
        for at, invitation in enumerate(server.invite(n).to_bytes() for n in range(2))
    ]
    server.register(Acceptance.from_bytes(client.commitment) for client in clients)
    while server.round < rounds:
        for at, client in enumerate(clients):
            client.train(server.broadcast(at), DATASETS[at], **SGD)
            server.receive(client.upload())
        assert all(receipt.accepted for receipt in server.close_round())
    server.finish()
    for at, client in enumerate(clients):
        client.train(server.broadcast(at, last=True), DATASETS[at], **SGD)
    return [
        (load_file(client.model_file), server.key_file(at) if server.issued else client.key_file)
        for at, client in enumerate(clients)
    ]


def on_flower(name, folder, rounds, fingerprints):
    def site(context):
        return Site(build(), DATASETS[context.node_config["partition-id"]], None, SGD, None, EPOCHS)

    strategy = SchemeStrategy(exchange_for(server_of(name, folder, rounds)))
    is_stock = SCHEMES[name].issues_keys
    if fingerprints:
        strategy = FingerprintStrategy(strategy, folder=folder / "server/keys/fingerprints")
    app = add_key_delivery(stock_app(build, DATASETS)) if is_stock else robwe_client_app(site)
    strategy.start(Grid(app, folder, nodes=2), num_rounds=rounds)
    return [
        (load_file(next(folder.glob(f"{at}/models/*"))), folder / f"{at}/keys/client-{at}.key")
        for at in range(2)
    ]


def cases():
    for name in ["toy", *SCHEMES]:
        marks = [pytest.mark.slow] if name == "sanitizer" else []
        if name != "sanitizer":  # the tests of its own run it without fingerprints
            yield pytest.param(name, False, id=name)
        if name in ("toy", "robwe", "sanitizer", "fedavg"):
            yield pytest.param(name, True, id=f"{name} with fingerprints", marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize("driver", [simulated, in_a_loop, on_flower])
@pytest.mark.parametrize(("name", "fingerprints"), list(cases()))
@pytest.mark.usefixtures("unchecked_relearning")
def test_it_runs_resumes_and_verifies(tmp_path, driver, name, fingerprints):
    home = RunDirectory(tmp_path / "server")
    driver(name, tmp_path, 1, fingerprints)
    digest = load_registry(home.registry_file).digest if name in MARKED else None
    results = driver(name, tmp_path, 2, fingerprints)
    state = home.checkpoint()["server"]
    assert state["round"] == 2 and state["flagged"] == []
    model, (images, labels) = build(), sample(test=True)
    for client, (weights, key) in enumerate(results):
        model.load_state_dict(weights)
        assert (model(images).argmax(1) == labels).float().mean() > 0.3
        if fingerprints:
            assert list(fedseal.trace(weights, home.fingerprints).recipients) == [
                f"client-{client}"
            ]
        if name in MARKED:
            assert fedseal.verify(model, key, registry=home.registry_file, digest=digest)
            assert not fedseal.verify(build(), key)
        if name in PERSONAL_MARKS:
            assert not fedseal.verify(model, results[1 - client][1])


def test_with_nothing_sent_there_is_nothing_to_fingerprint(tmp_path):
    with pytest.raises(fedseal.FedsealError, match="nothing is sent"):
        run(tmp_path, {"scheme.name": "local", "fingerprint.enabled": True})
    assert not list(tmp_path.iterdir())
