"""The settings of simulated clients' backdoors. docs/reference/settings.md explains them."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from fedseal.settings import Settings

Kind = Literal["badnets", "blend", "trojan", "fedipr", "large", "wave", "warp", "one-class"]


class Triggers(Settings):
    """Which backdoors the clients plant, and how."""

    kind: Kind | tuple[Kind, ...] = "badnets"
    each: int = Field(default=1, ge=1, le=100)
    size: int = Field(default=4, ge=1)
    poison: float = Field(default=0.1, gt=0, le=1)
    scale: float = Field(default=1.0, ge=1)
    conflicts: float = Field(default=0.0, ge=0, le=1)
    without: float = Field(default=0.0, ge=0, le=1)
    files: tuple[str, ...] = ()

    @field_validator("kind", mode="before")
    @classmethod
    def _kinds_are_known(cls, kind: Any) -> Any:
        kinds = kind if isinstance(kind, list | tuple) else [kind]
        if not kinds or any(one not in get_args(Kind) for one in kinds):
            raise ValueError(f"give one or a list of {', '.join(get_args(Kind))}")
        return kind

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.each * self.poison > 1:
            raise ValueError("each trigger needs images of its own, so each × poison is at most 1")
        return self

    def kind_of(self, number: int) -> Kind:
        """Several kinds are dealt out to the triggers in turn."""
        return self.kind if isinstance(self.kind, str) else self.kind[number % len(self.kind)]
