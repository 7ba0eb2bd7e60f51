"""Showing a table of settings as the keywords of a public class or method."""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

from fedseal.settings import Settings

Documented = TypeVar("Documented", bound=Callable[..., Any])
_ENTRY = re.compile(r"^(?P<indent> *)\*\*\w+: .*$", re.MULTILINE)


def takes_settings(*tables: type[Settings]) -> Callable[[Documented], Documented]:
    """Spell out `**settings` in the signature, and under Args in the docstring.

    So `help()` and the reference give each keyword with its type, default and meaning, and these
    still have one home, the table that also checks them.
    """
    fields = {name: field for table in tables for name, field in table.model_fields.items()}

    def spell_out(target: Documented) -> Documented:
        function: Any = vars(target)["__init__"] if isinstance(target, type) else target
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        entries = []
        for name, field in fields.items():
            if name not in signature.parameters:  # Sanitizer's `defence` is the data, not a share
                kind = inspect.Parameter.KEYWORD_ONLY
                parameters.append(
                    inspect.Parameter(
                        name, kind, default=field.default, annotation=field.annotation
                    )
                )
                entries.append(f"{name}: {field.description}")
        function.__signature__ = signature.replace(parameters=parameters)
        target.__doc__ = _ENTRY.sub(
            lambda found: "\n".join(found["indent"] + entry for entry in entries),
            target.__doc__ or "",
        )
        return target

    return spell_out
