"""`scan`: tracing many suspects, of which most are innocent."""

import logging
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from fedseal.default_device import ignores_default_device
from fedseal.errors import CannotCheck, FedsealError, as_cannot_check, first_line, refuse_key_text
from fedseal.fingerprints.folder import KeeperFolder, find_keeper
from fedseal.fingerprints.history import history_of
from fedseal.fingerprints.hub.architecture import has_marked_names, require_like_architecture
from fedseal.fingerprints.hub.by_repository import Downloads, trace_repository
from fedseal.fingerprints.hub.combining import as_one_of
from fedseal.fingerprints.hub.screening import is_sure
from fedseal.fingerprints.queries import QueryOptions
from fedseal.fingerprints.result import Trace
from fedseal.fingerprints.scanning import rows
from fedseal.fingerprints.scanning.journal import Journal
from fedseal.fingerprints.scanning.rows import Scan, Scanned
from fedseal.fingerprints.tracing import trace_history
from fedseal.formats.matching import OtherArchitecture
from fedseal.formats.merging import is_adapter
from fedseal.formats.stored_model import hash_of_files
from fedseal.storage import File, as_path
from fedseal.suspects.hub.address import Address, is_on_hub
from fedseal.suspects.hub.client import HubClient, RateLimited
from fedseal.suspects.hub.repository import Repository, derived_from, pinned
from fedseal.suspects.opening import open_base, open_suspect
from fedseal.suspects.suspect import Suspect

_NOT_REACHED = "The scan stopped before it. Run the same command to go on."
_TOO_WEAK = (
    "Somebody stands out, but not enough for so many suspects. Query it, or find a better copy."
)
log = logging.getLogger("fedseal")


@ignores_default_device
def scan(
    suspects: File | Iterable[File],
    keys: File,
    *,
    derived_from: str | None = None,
    out: File | None = None,
    base: File | None = None,
    download: float = 1.0,
    no_uploads: bool = False,
    timeout: float = 30,
    progress: Callable[[str, int, int], None] | None = None,
) -> Scan:
    """Traces many suspects by their weights, and corrects the p-values for their number.

    Args:
        suspects: Files, folders and `hf://ORG/NAME` addresses. It may be empty with `derived_from`.
        keys: A `Fingerprinter`'s folder, or a run that has one.
        derived_from: `ORG/NAME`. Every model on the Hub that declares it as its base is added.
        out: Where the table goes, as CSV. A further scan to the same table skips each suspect
            that was finished and has not changed.
        base: The model that suspects which are adapters were trained on.
        download: The most gigabytes to download of a repository that screening does not settle.
        no_uploads: Says that the last copies were never sent back to a server.
        timeout: The seconds to wait for each of the Hub's answers.
        progress: Called with a stage, the suspects done and their total.

    Returns:
        A row for each suspect, also for one that is gated, missing or damaged. It is true if
        somebody is named.

    Raises:
        CannotCheck: The keeper's folder or the Hub's list cannot be read, or the Hub's rate limit
            lasts too long to wait. The table then holds what was finished.
        FedsealError: There is no suspect, or `out` holds something else.
    """
    given = [suspects] if isinstance(suspects, str | os.PathLike) else suspects
    names = [_valid(os.fspath(suspect)) for suspect in given]
    if not names and derived_from is None:
        raise FedsealError("Name at least one suspect, or give --derived-from ORG/NAME.")
    if not download >= 0:
        raise FedsealError(f"download is {download}. Give a number of gigabytes, or 0.")
    table = None if out is None else as_path(out)
    if table:
        rows.require_free(table)
    with as_cannot_check():
        scanner = _Scanner(keys, table, base, download * 1e9, no_uploads, timeout)
        if derived_from is not None:
            names += scanner.derived_from(derived_from, may_be_none=bool(names))
    found = {name: Scanned(name, rows.NOT_CHECKED, cause=_NOT_REACHED) for name in names}
    try:
        for done, name in enumerate(list(found)):
            if progress:
                progress("Suspects", done, len(found))
            found[name] = _corrected(scanner.row_of(name), len(found))
    except RateLimited as error:
        raise CannotCheck(f"{error} Run the same command later to go on.") from None
    finally:
        if table:
            rows.write_table(Scan(tuple(found.values())), table)
    return Scan(tuple(found.values()))


def _valid(name: str) -> str:
    refuse_key_text(name)
    if is_on_hub(name):
        return str(Address.parse(name))
    if re.search(r"[@?]|://", name) and not os.path.lexists(name):  # it may hold a password
        raise FedsealError("A scan takes files, folders and hf://ORG/NAME. Trace a URL by itself.")
    return name


def _corrected(row: Scanned, suspects: int) -> Scanned:
    if row.trace is None:
        return row
    trace = as_one_of(row.trace, suspects)
    if row.trace and not trace:
        return replace(row, result=rows.UNDECIDED, trace=trace, cause=_TOO_WEAK)
    return replace(row, trace=trace)


def _may_improve(row: Scanned) -> bool:
    """A faint result may have been held back by the limit on downloads, or by a failed one."""
    return row.result in (rows.TRACED, rows.UNDECIDED) and not (row.trace and is_sure(row.trace))


class _Scanner:
    """Gives each suspect's row as if it were the only one."""

    def __init__(
        self,
        keys: File,
        table: Path | None,
        base: File | None,
        most_bytes: float,
        no_uploads: bool,
        timeout: float,
    ) -> None:
        if (folder := find_keeper(keys)) is None:
            raise CannotCheck(f"{keys} holds no fingerprints. `fedseal issue` makes such a folder.")
        keeper = KeeperFolder(folder)
        self._history = history_of(keeper, no_uploads)
        self._most_bytes, self._timeout = most_bytes, timeout
        self._base_name = None if base is None else self._pinned(_valid(os.fspath(base)))
        is_local = self._base_name and not is_on_hub(self._base_name)
        base_identity = _identity(self._base) if is_local and self._base else self._base_name
        record = hash_of_files([keeper.record.path])
        self._journal = Journal(table, [record, self._history.damage, base_identity, no_uploads])

    @cached_property
    def _client(self) -> HubClient:
        return HubClient(self._timeout)

    @cached_property
    def _base(self) -> Suspect | None:
        """It is opened, and so downloaded, only once an adapter turns up."""
        return None if self._base_name is None else open_base(self._base_name, self._timeout)

    def derived_from(self, base: str, may_be_none: bool) -> list[str]:
        found = derived_from(self._client, address := Address.parse(base))
        if not found:
            message = f"No model on the Hub declares {address.repository} as its base."
            if not may_be_none:
                raise CannotCheck(message)
            log.warning(message)
        return list(map(str, found))

    def row_of(self, name: str) -> Scanned:
        try:
            name = self._pinned(name)
            local = None if is_on_hub(name) else open_suspect(name)
            identity = _identity(local) if local else name
            row = self._journal.get(identity)
            if row is None:
                row = self._answer(name, local)
                if not _may_improve(row):
                    self._journal.add(identity, row)
            return row
        except RateLimited:
            raise
        except Exception as error:  # one stranger's file must not stop the scan of the others
            cause = str(error) if isinstance(error, FedsealError) else first_line(error)
            return Scanned(name, rows.NOT_CHECKED, cause=cause)

    def _pinned(self, name: str) -> str:
        if is_on_hub(name):
            return str(pinned(self._client, Address.parse(name)))
        if not os.path.lexists(name):
            raise CannotCheck(f"Cannot read the model {name}: No such file or directory.")
        return name

    def _answer(self, name: str, local: Suspect | None) -> Scanned:
        try:
            found = self._trace(local) if local else self._trace_on_hub(name)
        except OtherArchitecture as error:
            return Scanned(name, rows.OTHER_ARCHITECTURE, cause=str(error))
        if found:
            return Scanned(name, rows.TRACED, found)
        return Scanned(name, rows.UNDECIDED if found.undecided else rows.NOT_TRACED, found)

    def _trace_on_hub(self, name: str) -> Trace:
        repository = Repository(self._client, Address.parse(name))
        # Strangers' models would fill the user's cache, so each is deleted after its trace.
        self._client.cache.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix="fedseal-", dir=self._client.cache.parent) as cache:
            downloads = Downloads(self._trace, bool(self._base_name), self._most_bytes, Path(cache))
            return trace_repository(repository, self._history, downloads)

    def _trace(self, suspect: Suspect) -> Trace:
        try:
            require_like_architecture(suspect, self._history)
        except OtherArchitecture:
            # Its files are at hand, and a copy from which units were cut has other shapes too.
            if has_marked_names(suspect, self._history):
                with suppress(CannotCheck):
                    return trace_history(suspect, self._history, QueryOptions())
            raise
        may_need_base = any(one.is_adapter for one in suspect.weight_sets())
        may_need_base |= any(is_adapter(model.weights, {}) for model in self._history.issued)
        base = self._base if may_need_base else None
        return trace_history(suspect, self._history, QueryOptions(base=base))


def _identity(local: Suspect) -> object:
    """It changes when any of the model's files does, and costs less than their hashes."""
    stats = {str(file.absolute()): file.stat() for file in local.stored.files}
    files = {
        name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()
    }
    return [local.name, files, local.stored.doubts]
