"""A TorchScript archive, whose weights are read as a checkpoint's. Its program is never run."""

from fedseal.formats.files.checkpoint import CHECKPOINT
from fedseal.formats.files.file_format import FileFormat, Header


def _recognises(header: Header) -> bool:
    return header.has_member("constants.pkl") and header.has_member("data.pkl")


TORCHSCRIPT = FileFormat("PyTorch", (".pt",), _recognises, CHECKPOINT.read)
