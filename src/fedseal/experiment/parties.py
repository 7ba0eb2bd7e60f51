"""The server, the clients and their keys, for each scheme. A new scheme is added here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from fedseal.attacks.tampering import false_bits
from fedseal.data.examples import Examples
from fedseal.evidence.keys import Key, Secrets, bare_server_key
from fedseal.experiment.backdoors import Backdoors, plant_backdoors
from fedseal.experiment.setup import SimulationSetup
from fedseal.federation.records import ClientHalf
from fedseal.federation.server import Server
from fedseal.marks.triggers import Trigger
from fedseal.models.weights import weights_of
from fedseal.randomness import generator
from fedseal.schemes import fedipr
from fedseal.schemes.plain import FedAvgClient, FedRepClient
from fedseal.schemes.robwe import enrolment
from fedseal.schemes.robwe.client import RobWEClientHalf
from fedseal.schemes.robwe.server import RobWEServerHalf
from fedseal.schemes.sanitizer.enrolment import make_keys
from fedseal.schemes.sanitizer.pipeline import SanitizerPipeline
from fedseal.schemes.sanitizer.server import SanitizerServerHalf
from fedseal.schemes.sanitizer.server_model import ServerModel


@dataclass
class Parties:
    server: Server
    clients: Sequence[ClientHalf]
    data: list[Examples]
    server_key: Key | None = None
    keys: list[Key] = field(default_factory=list)
    # The truth, which only the evaluation reads.
    malicious: list[int] = field(default_factory=list)
    triggers: dict[int, Trigger] = field(default_factory=dict)
    backdoors: Backdoors | None = None


def _malicious(setup: SimulationSetup) -> list[int]:
    experiment = setup.experiment
    order = torch.randperm(len(setup.shares), generator=generator(experiment.seed, "malicious"))
    fraction = experiment.adversary.fraction
    return sorted(order[: max(round(fraction * len(order)), fraction > 0)].tolist())


def _plain_server(setup: SimulationSetup, by_samples: bool) -> Server:
    body = weights_of(setup.model, setup.layout.body)
    return Server(body, len(setup.shares), setup.experiment.screening, by_samples=by_samples)


def _fedavg(setup: SimulationSetup, secrets: Secrets) -> Parties:
    """Also local training, in which the head is the whole model."""
    head, epochs = (
        weights_of(setup.model, setup.layout.head),
        setup.experiment.federation.local_epochs,
    )
    clients = [FedAvgClient(client, head, epochs) for client in range(len(setup.shares))]
    return Parties(_plain_server(setup, by_samples=True), clients, setup.shares)


def _fedrep(setup: SimulationSetup, secrets: Secrets) -> Parties:
    head, federation = weights_of(setup.model, setup.layout.head), setup.experiment.federation
    refit_all = setup.experiment.robwe.refit == "all"
    clients = [
        FedRepClient(client, head, federation.local_epochs, federation.head_epochs, refit_all)
        for client in range(federation.clients)
    ]
    return Parties(_plain_server(setup, by_samples=False), clients, setup.shares)


def _robwe(setup: SimulationSetup, secrets: Secrets) -> Parties:
    experiment, layout = setup.experiment, setup.layout
    settings, federation, adversary = experiment.robwe, experiment.federation, experiment.adversary
    server_key = enrolment.server_key(
        secrets.of(None), layout, federation.clients, settings, secrets.research
    )
    head, malicious = weights_of(setup.model, layout.head), _malicious(setup)
    keys, clients = [], []
    for client in range(federation.clients):
        invitation = enrolment.invite(server_key, client)
        key = enrolment.client_key(
            secrets.of(client), invitation, layout, settings, secrets.research
        )
        bits = None
        if client in malicious:
            honest = invitation.slice.bits()
            bits = false_bits(honest, adversary.tamper, experiment.seed, client, adversary.collude)
        keys.append(key)
        clients.append(
            RobWEClientHalf(
                key, head, federation.local_epochs, federation.head_epochs, settings, bits
            )
        )
    body = weights_of(setup.model, layout.body)
    server = RobWEServerHalf(body, server_key, settings, experiment.screening)
    return Parties(server, clients, setup.shares, server_key, keys, malicious)


def _fedipr(setup: SimulationSetup, secrets: Secrets) -> Parties:
    server_key = bare_server_key("fedipr", secrets)
    keys = [
        fedipr.client_key(
            secrets.of(client), client, server_key, setup.layout, setup.experiment.robwe.bits
        )
        for client in range(len(setup.shares))
    ]
    clients = [fedipr.FedIPRClient(key, setup.experiment.federation.local_epochs) for key in keys]
    return Parties(_plain_server(setup, by_samples=True), clients, setup.shares, server_key, keys)


def _backdoor(setup: SimulationSetup, secrets: Secrets) -> Parties:
    parties = _fedavg(setup, secrets)
    parties.malicious = _malicious(setup)
    parties.backdoors = backdoors = plant_backdoors(setup, parties.malicious)
    parties.triggers = {client: own[0] for client, own in backdoors.triggers.items()}
    parties.data = [backdoors.poison(client, data) for client, data in enumerate(setup.shares)]
    return parties


def _sanitizer(setup: SimulationSetup, secrets: Secrets) -> Parties:
    experiment, parties = setup.experiment, _backdoor(setup, secrets)
    assert setup.defence
    shape, classes = setup.blueprint.shape, setup.blueprint.classes
    parties.server_key, keys = make_keys(
        secrets,
        len(setup.shares),
        shape,
        classes,
        experiment.sanitizer,
        experiment.data.normalisation,
    )
    bf16 = experiment.precision == "bf16"
    server_model = ServerModel(setup.model, setup.layout, setup.defence, experiment.seed, bf16)
    pipeline = SanitizerPipeline(
        setup.model, server_model, parties.server_key, keys, experiment.sanitizer
    )
    parties.server = SanitizerServerHalf(weights_of(setup.model), pipeline, experiment.screening)
    parties.keys = pipeline.keys  # it completes them as it finishes
    return parties


SCHEMES: dict[str, Callable[[SimulationSetup, Secrets], Parties]] = {
    "robwe": _robwe,
    "sanitizer": _sanitizer,
    "fedipr": _fedipr,
    "backdoor": _backdoor,
    "fedrep": _fedrep,
    "fedavg": _fedavg,
    "local": _fedavg,
}
