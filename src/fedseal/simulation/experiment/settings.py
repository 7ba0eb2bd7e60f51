"""Every setting of an experiment file. docs/reference/settings.md explains them."""

from functools import cache
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, create_model, field_validator, model_validator

from fedseal.errors import nearest
from fedseal.federation.averaging import Aggregation
from fedseal.federation.optimisers import Optimisation
from fedseal.federation.scheme import Scheme
from fedseal.federation.screening import Screening
from fedseal.models.build import Normalisation
from fedseal.schemes.catalogue import DEFAULT_SCHEME, SCHEMES
from fedseal.settings import MAX_CLIENTS, Settings
from fedseal.simulation.data import partitions
from fedseal.simulation.data.reading import Reading
from fedseal.simulation.experiment.backdoor_settings import Triggers


class Data(Reading):
    """Where the examples come from, and how they are divided."""

    source: str = "fashion-mnist"
    partition: str = "dirichlet:0.5"
    max_per_client: int | None = Field(default=None, ge=1)
    max_test: int | None = Field(default=None, ge=1)
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    @field_validator("partition")
    @classmethod
    def _known_rule(cls, rule: str) -> str:
        partitions.parse(rule)
        return rule

    @model_validator(mode="after")
    def _normalisation_is_whole(self) -> Self:
        if len(self.mean or ()) != len(self.std or ()) or min(self.std or [1]) <= 0:
            raise ValueError("give both mean and std, with a value a channel and std above 0")
        return self

    @model_validator(mode="after")
    def _tables_are_not_images(self) -> Self:
        if self.label and (self.mean or self.size or self.pixel_max):
            raise ValueError(
                "mean, std, size and pixel_max are for images. A table's columns are standardised "
                "without them"
            )
        return self

    @property
    def normalisation(self) -> Normalisation | None:
        return Normalisation(mean=self.mean, std=self.std) if self.mean and self.std else None


class Model(Settings):
    """Which model is trained, and which part of it is private."""

    name: str = "cnn"
    head: tuple[str, ...] | None = Field(default=None, min_length=1)
    width: int | None = Field(default=None, ge=1, le=65536)
    pretrained: bool = False

    @field_validator("head", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, head: object) -> object:
        return [head] if isinstance(head, str) else head


class Federation(Optimisation):
    """How many clients train, how often and for how long."""

    clients: int = Field(default=100, ge=1, le=MAX_CLIENTS)
    fraction: float = Field(default=0.1, gt=0, le=1)
    rounds: int = Field(default=50, ge=1)
    local_epochs: int = Field(default=1, ge=1, le=10_000)
    head_epochs: int = Field(default=10, ge=1, le=10_000)


class SchemeChoice(Settings):
    """Which scheme runs, and in which form."""

    name: str = DEFAULT_SCHEME
    preset: Literal["default", "paper"] = "default"
    research_keys: bool = False

    @field_validator("name")
    @classmethod
    def _is_registered(cls, name: str) -> str:
        if name not in SCHEMES:
            raise ValueError(f"the schemes are {', '.join(SCHEMES)}. {nearest(name, SCHEMES)}")
        return name


class Fingerprint(Settings):
    """Whether each client is sent a copy of its own."""

    enabled: bool = False
    strength: float | None = Field(default=None, gt=0, le=1)
    budget_mb: float | None = Field(default=None, gt=0)


class Adversary(Settings):
    """How many of the simulated clients are dishonest."""

    fraction: float = Field(default=0.0, ge=0, le=1)
    tamper: float = Field(default=0.1, gt=0, le=1)
    collude: bool = False


class Experiment(Settings):
    """The tables that every scheme shares. `experiment_type` adds the schemes' own."""

    version: Literal[1] = 1
    seed: int = 0
    device: str = "auto"
    engine: Literal["auto", "reference", "batched"] = "auto"
    precision: Literal["fp32", "bf16"] = "fp32"
    data: Data = Data()
    model: Model = Model()
    federation: Federation = Federation()
    aggregation: Aggregation = Aggregation()
    scheme: SchemeChoice = SchemeChoice()
    fingerprint: Fingerprint = Fingerprint()
    adversary: Adversary = Adversary()
    screening: Screening = Screening()
    triggers: Triggers = Triggers()

    if TYPE_CHECKING:

        def __getattr__(self, section: str) -> Any: ...

    @property
    def chosen_scheme(self) -> Scheme[Any]:
        return SCHEMES[self.scheme.name]

    @property
    def scheme_settings(self) -> Any:
        section = self.chosen_scheme.section
        return getattr(self, section) if section else Settings()


def experiment_type() -> type[Experiment]:
    """`Experiment`, with a table for each registered scheme that has settings."""
    sections = {s.section: s.settings_type for s in SCHEMES.values() if s.section}
    return _with_sections(tuple(sections.items()))


@cache
def _with_sections(sections: tuple[tuple[str, type[Settings]], ...]) -> type[Experiment]:
    fields: dict[str, Any] = {name: (kind, kind()) for name, kind in sections}
    return create_model("Experiment", __base__=Experiment, **fields)
