"""A simulation's server and clients, and the truth about them that only the evaluation reads."""

from dataclasses import dataclass
from functools import partial

import torch

from fedseal.data.examples import Examples
from fedseal.errors import FedsealError
from fedseal.expansion import derive_secret
from fedseal.federation.checkpoint import State
from fedseal.federation.client import Client
from fedseal.federation.scheme import ClientInputs, ServerInputs
from fedseal.federation.server import Server
from fedseal.fingerprints.issuing import Fingerprinter
from fedseal.models.weights import Weights, load_weights, weights_of
from fedseal.randomness import generator
from fedseal.registry.keys import Key, Secrets
from fedseal.simulation.attacks.tampering import false_bits
from fedseal.simulation.experiment.backdoors import Backdoors, plant_backdoors
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.setup import SimulationSetup


@dataclass(frozen=True)
class Parties:
    """The server, the clients, and each client's data."""

    setup: SimulationSetup
    server: Server
    clients: list[Client]
    data: list[Examples]
    malicious: list[int]
    backdoors: Backdoors | None

    @property
    def keys(self) -> list[Key]:
        """By client, whoever made them. There are none without marks."""
        return self.server.issued or [client.key for client in self.clients if client.key]

    def model_of(self, client: int) -> Weights:
        """All that a client's model has beside the frozen tensors."""
        return self.server.model_for(client) | self.clients[client].half.private_weights()

    def open(self) -> State:
        """Enrol everybody, storing the keys. Returns what a checkpoint holds beside the server."""
        server, experiment = self.server, self.setup.experiment
        state = server.open()
        for client, own in zip(self.clients, state.get("clients", ())):
            client.half.load_state(own)
        server.register([client.accept() for client in self.clients])
        if (settings := experiment.fingerprint).enabled and server.weights:
            repeatable = derive_secret(bytes(32), f"research/{experiment.seed}/fingerprints")
            keeper = Fingerprinter(
                RunDirectory(server.folder).fingerprints,
                settings.strength,
                budget_mb=settings.budget_mb,
                frozen=[name for name in server.weights if name not in self.setup.layout.trained],
                secret=repeatable if experiment.scheme.research_keys else None,
            )
            server.use_fingerprints(keeper)
        return state


def make_parties(setup: SimulationSetup, directory: RunDirectory, resume: bool = False) -> Parties:
    """It writes nothing, and refuses whatever can be refused."""
    experiment, layout = setup.experiment, setup.layout
    scheme, settings = experiment.chosen_scheme, experiment.scheme_settings
    secrets = Secrets(directory.keys, experiment.seed if experiment.scheme.research_keys else None)
    inputs = ServerInputs(
        setup.model,
        layout,
        len(setup.shares),
        settings,
        secrets,
        experiment.screening,
        experiment.aggregation,
        setup.defence,
        experiment.data.normalisation,
        experiment.seed,
        experiment.precision == "bf16",
    )
    server = Server(scheme, inputs, directory.path, resume=resume)
    if experiment.fingerprint.enabled and not server.weights and not directory.holds_training():
        raise FedsealError(
            "Every layer is private, so nothing is sent that a fingerprint could mark. Choose a "
            "scheme that shares layers, or set fingerprint.enabled = false."
        )
    load_weights(setup.model, server.frozen.weights)
    malicious = [] if scheme.adversary == "none" else _malicious(setup)
    head, federation = weights_of(setup.model, layout.head), experiment.federation

    def client(number: int) -> Client:
        tamper = None
        if scheme.adversary == "tampers" and number in malicious:
            tamper = partial(_tampered, setup, number)
        epochs = federation.local_epochs, federation.head_epochs
        own = ClientInputs(server.invite(number), layout, head, settings, *epochs, tamper)
        return Client(scheme, own, secrets)

    clients = list(map(client, range(len(setup.shares))))
    if scheme.adversary != "backdoors":
        return Parties(setup, server, clients, setup.shares, malicious, None)
    backdoors = plant_backdoors(setup, malicious)
    data = [backdoors.poison(number, own) for number, own in enumerate(setup.shares)]
    return Parties(setup, server, clients, data, malicious, backdoors)


def _malicious(setup: SimulationSetup) -> list[int]:
    experiment = setup.experiment
    order = torch.randperm(len(setup.shares), generator=generator(experiment.seed, "malicious"))
    fraction = experiment.adversary.fraction
    count = max(round(fraction * len(order)), 1) if fraction > 0 else 0
    return sorted(order[:count].tolist())


def _tampered(setup: SimulationSetup, client: int, honest: torch.Tensor) -> torch.Tensor:
    adversary = setup.experiment.adversary
    return false_bits(honest, adversary.tamper, setup.experiment.seed, client, adversary.collude)
