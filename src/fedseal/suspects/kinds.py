"""The suspects that have no weights, and more to them than a function from inputs to scores."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from fedseal.errors import CannotCheck
from fedseal.formats.stored_model import StoredModel
from fedseal.models.calls import Inputs
from fedseal.suspects.answers import Queryable
from fedseal.suspects.connection import Connection
from fedseal.suspects.endpoint import Endpoint, names_a_model, no_model_in
from fedseal.suspects.functions import Function
from fedseal.suspects.suspect import Suspect
from fedseal.suspects.transcripts.answer_kinds import SCORES, TEXTS
from fedseal.suspects.transcripts.transcript import Transcript

_NO_MARK = "Text and saved answers can show a fingerprint, and no key's mark."


class FunctionSuspect(Suspect):
    """The user's function, which may take a batch or a prompt."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        super().__init__(name or "the function", queryable=Function(function))
        self.function, self.is_named = function, name is not None


class TextServer(Suspect):
    """A URL that is not of the Open Inference Protocol, and so may be a language model's API."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        if names_a_model(connection):  # a proxy may serve that protocol under another path
            endpoint = Endpoint(connection)
            super().__init__(endpoint.name, queryable=endpoint)
        else:
            refusal = _Refusal(f"{no_model_in(connection)} {_NO_MARK}")
            super().__init__(connection.name, queryable=refusal)


class SavedText(Suspect):
    """A `.jsonl` file of prompts and what a model wrote after them."""

    def __init__(self, path: str) -> None:
        super().__init__(path, StoredModel({}, [Path(path)]), _Refusal(_NO_MARK))
        self.transcript = Transcript(TEXTS, Path(path))


class SavedScores(Suspect):
    """A folder in which an earlier trace saved its queries and their answers."""

    def __init__(self, path: str) -> None:
        refusal = _Refusal(f"{_NO_MARK} If a model lies beside the answers, name its file.")
        super().__init__(path, StoredModel({}, SCORES.files_in(Path(path))), refusal)
        self.transcript = Transcript(SCORES, Path(path))


class _Refusal(Queryable):
    """Stands in for a model that cannot be sent a batch."""

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def infer(self, inputs: Inputs) -> NoReturn:
        raise CannotCheck(self._cause)
