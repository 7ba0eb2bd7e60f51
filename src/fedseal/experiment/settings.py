"""Every setting of an experiment file. docs/settings.md explains them."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from fedseal.data import partitions
from fedseal.data.reading import Reading
from fedseal.experiment.backdoor_settings import Triggers
from fedseal.federation.screening import Screening
from fedseal.federation.training import Optimisation
from fedseal.models.build import Normalisation
from fedseal.schemes.robwe.settings import RobWESettings
from fedseal.schemes.sanitizer.settings import SanitizerSettings
from fedseal.settings import MAX_CLIENTS, Settings

PERSONALISED = ("robwe", "fedrep", "local")
BACKDOORED = ("sanitizer", "backdoor")


class Data(Reading):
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

    @property
    def normalisation(self) -> Normalisation | None:
        return Normalisation(mean=self.mean, std=self.std) if self.mean and self.std else None


class Model(Settings):
    name: str = "cnn"
    head: tuple[str, ...] | None = Field(default=None, min_length=1)
    width: int | None = Field(default=None, ge=1, le=65536)
    pretrained: bool = False

    @field_validator("head", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, head: object) -> object:
        return [head] if isinstance(head, str) else head


class Federation(Optimisation):
    clients: int = Field(default=100, ge=1, le=MAX_CLIENTS)
    fraction: float = Field(default=0.1, gt=0, le=1)
    rounds: int = Field(default=50, ge=1)
    local_epochs: int = Field(default=1, ge=1, le=10_000)
    head_epochs: int = Field(default=10, ge=1, le=10_000)


class Scheme(Settings):
    name: Literal["robwe", "sanitizer", "fedipr", "backdoor", "fedrep", "fedavg", "local"] = "robwe"
    preset: Literal["default", "paper"] = "default"
    research_keys: bool = False


class Adversary(Settings):
    fraction: float = Field(default=0.0, ge=0, le=1)
    tamper: float = Field(default=0.1, gt=0, le=1)
    collude: bool = False


class Experiment(Settings):
    version: Literal[1] = 1
    seed: int = 0
    device: str = "auto"
    engine: Literal["auto", "reference", "batched", "graphs"] = "auto"
    precision: Literal["fp32", "bf16"] = "fp32"
    data: Data = Data()
    model: Model = Model()
    federation: Federation = Federation()
    scheme: Scheme = Scheme()
    adversary: Adversary = Adversary()
    screening: Screening = Screening()
    robwe: RobWESettings = RobWESettings()
    sanitizer: SanitizerSettings = SanitizerSettings()
    triggers: Triggers = Triggers()
