"""The base of every group of settings: frozen, typed, and strict about names."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from fedseal.errors import FedsealError, nearest

MAX_CLIENTS = 100_000
MAX_BITS = 4096


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_truth_as_number(cls, value: Any, info: Any) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name].annotation is not bool:
            raise ValueError("true or false makes no sense here")
        return value

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        """Validate, and report every bad setting at once."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = dict.fromkeys(cls._explain(problem) for problem in error.errors())
            raise FedsealError("\n".join(problems)) from None

    @classmethod
    def names(cls) -> list[str]:
        found = []
        for name, field in cls.model_fields.items():
            found.append(name)
            if isinstance(field.default, Settings):
                found += [f"{name}.{inner}" for inner in field.default.names()]
        return found

    @classmethod
    def _explain(cls, problem: Any) -> str:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            misplaced = [n for n in cls.names() if n.split(".")[-1] == problem["loc"][-1]]
            return f"Unknown setting '{name}'. {nearest(name, misplaced or cls.names())}"
        cause = problem["msg"].removeprefix("Value error, ")
        return f"{name} = {str(problem['input'])[:80]!r}: {cause}." if name else f"{cause}."
