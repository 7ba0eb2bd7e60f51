"""Training without keyed marks."""

from fedseal.federation.client_half import ClientHalf, FedRepClient
from fedseal.federation.scheme import ClientInputs, Scheme
from fedseal.registry.keys import Key
from fedseal.schemes.robwe.scheme import RobWE
from fedseal.schemes.robwe.settings import RobWESettings
from fedseal.schemes.sanitizer.scheme import BackdooredImages
from fedseal.settings import Settings


class FedAvg(Scheme[Settings]):
    """One shared model, averaged by sample counts."""

    name = "fedavg"


class Local(Scheme[Settings]):
    """Every layer is private, so each client trains alone."""

    name = "local"
    private_part = "all"


class FedRep(Scheme[RobWESettings]):
    """RobWE's training without its marks."""

    name = "fedrep"
    section, settings_type, paper = RobWE.section, RobWE.settings_type, RobWE.paper
    private_settings = ("refit",)
    private_part, weighting = "head", "uniform"

    def client_half(self, inputs: ClientInputs[RobWESettings], key: Key | None) -> ClientHalf:
        client, refit_all = inputs.invitation.client, inputs.settings.refit == "all"
        return FedRepClient(client, inputs.head, inputs.epochs, inputs.head_epochs, refit_all)


class Undefended(BackdooredImages):
    """Sanitizer's control: the same clients and data, and a server that only averages."""

    name = "backdoor"
