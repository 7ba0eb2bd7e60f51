"""What a scheme gives the drivers: its settings, its keys and its two halves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor, nn

from fedseal.data.examples import Examples
from fedseal.errors import FedsealError
from fedseal.federation.averaging import Aggregation
from fedseal.federation.client_half import ClientHalf, FedAvgClient
from fedseal.federation.invitation import Invitation
from fedseal.federation.screening import Screening
from fedseal.federation.server_half import RoundRules, ServerHalf
from fedseal.models.build import Normalisation
from fedseal.models.calls import Inputs
from fedseal.models.layout import Layout, find_layout
from fedseal.models.weights import Weights, weights_of
from fedseal.registry.keys import Key, Secrets
from fedseal.settings import Settings
from fedseal.watermarks.weight_mark import WeightMark

Own = TypeVar("Own", bound=Settings)


@dataclass(frozen=True)
class ServerInputs(Generic[Own]):
    """All that a server knows. It holds no client's data, head or private key."""

    model: nn.Module
    layout: Layout
    clients: int
    settings: Own
    secrets: Secrets
    screening: Screening = field(default_factory=Screening)
    aggregation: Aggregation = field(default_factory=Aggregation)
    defence: Examples | None = None
    normalisation: Normalisation | None = None
    seed: int = 0
    bf16: bool = False

    def body(self) -> Weights:
        return weights_of(self.model, self.layout.body)

    def rules(self) -> RoundRules:
        return RoundRules(set(self.layout.trained), self.screening, self.aggregation)


@dataclass(frozen=True)
class ClientInputs(Generic[Own]):
    """All that a client knows, apart from its data and its key."""

    invitation: Invitation
    layout: Layout
    head: Weights
    settings: Own
    epochs: int
    head_epochs: int
    tamper: Callable[[Tensor], Tensor] | None = None
    """In a simulation, the bits that a dishonest client embeds in place of those it was given."""


class Scheme(Generic[Own]):
    """A way to train and mark a model. As it stands it is FedAvg, and a subclass says what differs.

    Register an instance in `schemes.catalogue`, and every driver can run it.
    """

    name: str
    section: str | None = None
    """The table of an experiment file that holds its settings."""
    settings_type: type[Settings] = Settings
    paper: Mapping[str, Any] = {}
    """The settings of the preset "paper"."""
    private_settings: Sequence[str] = ()
    """Those that each client may choose for itself. The server decides the others."""
    settings_of_finish: Sequence[str] = ()
    """Those that act only after the last round, and so may change when a run resumes."""
    experiment_defaults: Mapping[str, Any] = {}
    private_part: Literal["nothing", "head", "all"] = "nothing"
    weighting: Literal["uniform", "samples"] = "samples"
    needs_defence_data = False
    issues_keys = False
    """Whether the server makes the clients' keys, and hands them over after training.

    Its clients then need no code of fedseal's, and `exchange_for` lets a driver use stock ones.
    """
    adversary: Literal["none", "tampers", "backdoors"] = "none"
    """What a simulation's dishonest clients do."""

    def defence_share(self, settings: Own) -> float:
        """How much of a simulation's training data goes to the server, if it needs any."""
        return 0.0

    def check_task(self, example: Inputs, is_classifier: bool) -> None:
        """Refuse inputs or targets that the scheme cannot work with."""

    def layout(
        self, model: nn.Module, example: Inputs, head: Sequence[str] | None, classes: int | None
    ) -> Layout:
        """Split the model, and refuse one that the scheme cannot work with."""
        private = {"nothing": [], "head": head, "all": [""]}[self.private_part]
        layout = find_layout(model, example, private, classes)
        if self.private_part == "head" and not layout.trained_in("body"):
            raise FedsealError(
                f"The head {list(layout.head_modules)} leaves no body to train and share. "
                "Choose a smaller model.head, or unfreeze a layer."
            )
        return layout

    def server_key(self, inputs: ServerInputs[Own], stored: Key | None) -> Key | None:
        """None for a scheme without marks. `stored` is the key of a server that is resuming."""
        return None

    def issued_key(self, inputs: ServerInputs[Own], server: Key, client: int) -> Key:
        """A client's key, if the scheme `issues_keys`."""
        raise NotImplementedError

    def slice_for(self, server: Key, client: int) -> WeightMark | None:
        """The part of the server's mark that a client is invited to embed."""
        return None

    def client_key(
        self, inputs: ClientInputs[Own], secrets: Secrets, stored: Key | None
    ) -> Key | None:
        """The key that a client makes itself, if it does. `stored` is the one in its folder."""
        return None

    def server_half(
        self, inputs: ServerInputs[Own], key: Key | None, issued: list[Key]
    ) -> ServerHalf:
        """`issued` grows as clients join, and the half may complete its keys as it finishes."""
        return ServerHalf(inputs.body(), inputs.rules())

    def client_half(self, inputs: ClientInputs[Own], key: Key | None) -> ClientHalf:
        return FedAvgClient(inputs.invitation.client, inputs.head, inputs.epochs)
