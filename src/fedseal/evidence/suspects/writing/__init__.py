"""Writing a model, with some tensors replaced, in the form that it came in."""

from fedseal.evidence.suspects.writing.contents import Contents, contents_of
from fedseal.evidence.suspects.writing.destination import Destination
from fedseal.evidence.suspects.writing.model_file import ModelFile, Part

__all__ = ["Contents", "Destination", "ModelFile", "Part", "contents_of"]
