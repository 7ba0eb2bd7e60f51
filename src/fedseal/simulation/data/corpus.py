"""All the data of a simulation."""

from dataclasses import dataclass

from torch import Tensor

from fedseal.data.examples import Examples
from fedseal.data.tables.encoding import TableEncoding


@dataclass(frozen=True)
class Corpus:
    """A whole data set, with its classes numbered from 0."""

    train: Examples
    test: Examples
    class_names: list[str]
    """Empty where the targets are kept as they were given."""
    owners: list[Tensor] | None = None
    """Positions in `train` for each client, where the data came already divided."""
    recompressed: bool = False
    table: TableEncoding | None = None
    """How the inputs were made from the columns of CSV files."""
    owner_names: list[str] | None = None
    """The name of each client's CSV file or folder."""
