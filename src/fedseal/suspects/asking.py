"""Starting the transcript of a suspect that can be asked now, or going on with a stopped one."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fedseal.models.calls import Inputs, tensors_in
from fedseal.suspects.answers import Queryable
from fedseal.suspects.kinds import FunctionSuspect, TextServer
from fedseal.suspects.suspect import Suspect
from fedseal.suspects.text import Completion, TextFunction, Writer
from fedseal.suspects.text_endpoint import PromptForm, TextEndpoint
from fedseal.suspects.transcripts.answer_kinds import (
    SCORES,
    TEXTS,
    ScoreRow,
    ask_for_scores,
    input_shapes,
)
from fedseal.suspects.transcripts.origin import Origin
from fedseal.suspects.transcripts.saving import Places
from fedseal.suspects.transcripts.transcript import (
    Progress,
    Respondent,
    Transcript,
    open_transcript,
)


@dataclass(frozen=True)
class Asking:
    """How much may be asked, and where the answers are saved."""

    cap: int | None
    chosen: Path | None
    """The path that the user gave for the answers."""
    keeper: Path | None
    """The folder under which they are saved otherwise."""
    progress: Progress | None
    series: str = ""
    """Keeps these scores apart from the same suspect's answers to another kind of query."""

    def for_scores(
        self, suspect: Suspect, model: Queryable, examples: Inputs
    ) -> Transcript[ScoreRow]:
        """`model` answers for the suspect. The queries will have the form of `examples`."""
        origin = Origin.of(suspect.name)
        if self.chosen and suspect.sha256:  # a file may be moved, or replaced under its name
            origin = replace(origin, sha256=suspect.sha256)
        respondent = Respondent(
            origin,
            partial(ask_for_scores, model.answers),
            lambda saved: input_shapes(saved.inputs) == input_shapes(examples),
        )
        keeper = self.keeper if suspect.weights is None else None  # a file is free to ask again
        # Different copies often give discrete inputs the same labels, so then a name is needed.
        has_floats = any(tensor.is_floating_point() for tensor in tensors_in(examples))
        name = f"{suspect.name} {self.series}" if self.series else suspect.name
        places = Places(self.chosen, keeper, name, suspect.is_named or has_floats)
        return open_transcript(SCORES, respondent, places, self.cap, self.progress)

    def for_text(
        self,
        suspect: TextServer | FunctionSuspect,
        form: PromptForm,
        served_model: str | None,
        seed: str,
    ) -> Transcript[Completion]:
        """`seed` is what the prompts will be drawn from, which is saved with each reply."""
        write: Writer
        if isinstance(suspect, TextServer):
            write = endpoint = TextEndpoint(suspect.connection, form, served_model)
            origin = Origin.of(endpoint.address, {"model": endpoint.model}, seed)
            name = f"{suspect.connection.name} {served_model}"
        else:
            write = TextFunction(suspect.function)
            origin = Origin.of(suspect.name, seed=seed)
            name = suspect.name if suspect.is_named else ""
        respondent = Respondent(
            origin, lambda sent: list(map(write, sent)), lambda saved: isinstance(saved.prompt, str)
        )
        places = Places(self.chosen, self.keeper, name, suspect.is_named)
        return open_transcript(TEXTS, respondent, places, self.cap, self.progress)
