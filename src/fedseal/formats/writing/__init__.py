"""Writing a model, with some tensors replaced, in the form that it came in."""

from fedseal.formats.writing.contents import Contents, contents_of
from fedseal.formats.writing.destination import Destination
from fedseal.formats.writing.model_file import ModelFile, Part

__all__ = ["Contents", "Destination", "ModelFile", "Part", "contents_of"]
