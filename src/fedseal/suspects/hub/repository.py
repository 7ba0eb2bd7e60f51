"""A repository at one commit: which of its files may hold weights, and their bytes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, urlencode

from fedseal.errors import CannotCheck
from fedseal.formats.files.ranges import require_within
from fedseal.formats.files.table import weight_suffixes
from fedseal.formats.folders import INDEX
from fedseal.formats.stored_model import MAX_SETTINGS_BYTES, settings_in
from fedseal.suspects.hub.address import Address
from fedseal.suspects.hub.client import HubClient, NotByRanges, not_the_hub

_RELATIONS = ("", "finetune:", "quantized:", "merge:", "adapter:")
_PART_NUMBER = re.compile(r"(?<=-)\d{5}(?=-of-\d{5}\.gguf$)|(?<=consolidated\.)\d\d(?=\.pth$)")
_NO_WEIGHTS = re.compile(
    r"(^|/)(tokenizer|vocab|spiece|sentencepiece|training_args|scheduler|rng_state)[^/]*$"
    r"|imatrix[^/]*(?<!\.gguf)$|tfevents"
    r"|\.(jsonl?|txt|md|csv|log|py|ipynb|html|pdf|png|jpe?g|gif|webp|svg|mp[34]|wav|flac)$",
    re.IGNORECASE,
)
# A file of an unknown kind may be a model from the first size, and any file from the second.
_NOTABLE_BYTES, _SUSPICIOUS_BYTES = 64 << 10, 64 << 20


@dataclass
class Allowance:
    """What may still be fetched of some files together."""

    size: int
    requests: int = 1


class RemoteFile:
    """A `RangedFile` on the Hub. It keeps what it fetched, since a test reads a range again."""

    def __init__(
        self, client: HubClient, address: Address, size: int, allowance: Allowance
    ) -> None:
        self.name, self.size = str(address), size
        self._client, self._address, self._allowance = client, address, allowance
        self._fetched: list[tuple[int, bytes]] = []

    def read(self, start: int, length: int) -> bytes:
        require_within(self, start, length)
        for first, content in self._fetched:
            if first <= start and start + length <= first + len(content):
                return content[start - first : start - first + length]
        if length > self._allowance.size or not self._allowance.requests:
            raise NotByRanges(f"Too much of {self.name} would have to be read to screen it.")
        self._allowance.size -= length
        self._allowance.requests -= 1
        content = self._client.read(self._address, start, length, self.size) if length else b""
        self._fetched.append((start, content))
        return content


class Repository:
    """What an address named when it was opened. A later push changes nothing that is read."""

    def __init__(self, client: HubClient, address: Address) -> None:
        """`address` has a commit for its revision, as `pinned` gives it."""
        self.client, self.address = client, address
        self.sizes: dict[str, int] = {}
        """Of every file in the repository."""
        self._settings: dict[str, dict[str, Any]] = {}
        route = f"models/{address.repository}/tree/{address.revision}"
        try:
            for page in client.pages(route, "recursive=true", address):
                self.sizes |= {e["path"]: int(e["size"]) for e in page if e["type"] == "file"}
        except (KeyError, TypeError, ValueError):
            raise not_the_hub(address) from None

    def weight_files(self) -> list[str]:
        """The files under the address that may hold weights, or list their shards."""
        path = self.address.path
        if path in self.sizes:
            return self.parts_of(path)
        inside = [name for name in sorted(self.sizes) if not path or name.startswith(f"{path}/")]
        if path and not inside:
            raise CannotCheck(f"{self.address} names a file that the repository does not have.")
        if found := list(filter(self._may_hold_weights, inside)):
            return found
        raise CannotCheck(f"{self.address} holds no weights file.")

    def _may_hold_weights(self, name: str) -> bool:
        size = self.sizes[name]
        if name.endswith(INDEX) or size >= _SUSPICIOUS_BYTES:
            return True
        is_likely = name.lower().endswith(weight_suffixes()) or size >= _NOTABLE_BYTES
        return is_likely and not _NO_WEIGHTS.search(name)

    def parts_of(self, name: str) -> list[str]:
        """The files of one model, given one of them or their index. The leading one comes first."""
        if name.endswith(INDEX):
            places = self.settings(name).get("weight_map")
            if not (isinstance(places, dict) and places):
                raise CannotCheck(f"{self.at(name)} is damaged: it has no weight_map.")
            shards = [beside(name, shard) for shard in sorted(set(map(str, places.values())))]
            if not self.sizes.keys() >= set(shards):
                raise CannotCheck(f"{self.at(name)} lists a shard that is missing.")
            return [name, *shards]
        if name.endswith(".onnx"):  # its weights may lie in model.onnx_data or model.onnx.data
            return [other for other in sorted(self.sizes) if other.startswith(name)]
        if not _PART_NUMBER.search(name):
            return [name]
        whole = _PART_NUMBER.sub("", name)
        return [other for other in sorted(self.sizes) if _PART_NUMBER.sub("", other) == whole]

    def models(self, files: Iterable[str]) -> list[list[str]]:
        """The files, grouped by model. One that a damaged index lists stands alone."""
        found, taken = [], set[str]()
        for name in sorted(files, key=lambda name: not name.endswith(INDEX)):
            if name not in taken:
                try:
                    found.append(self.parts_of(name))
                except CannotCheck:  # reading the index as a model gives the cause again
                    found.append([name])
                taken.update(found[-1])
        return found

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's content, which is empty if there is no such file."""
        if name in self.sizes and name not in self._settings:
            if self.sizes[name] > MAX_SETTINGS_BYTES:
                raise CannotCheck(f"{self.at(name)} is too large to be a settings file.")
            text = self.file(name, Allowance(MAX_SETTINGS_BYTES)).read(0, self.sizes[name])
            self._settings[name] = settings_in(text, str(self.at(name)))
        return self._settings.get(name, {})

    def file(self, name: str, allowance: Allowance) -> RemoteFile:
        return RemoteFile(self.client, self.at(name), self.sizes[name], allowance)

    def at(self, name: str) -> Address:
        """A stranger chose the name, and it will be printed and joined to a local folder."""
        if not name.isprintable() or re.search(r"(^|/)\.{0,2}(/|$)|[\\:]", name):
            raise CannotCheck(f"{self.address} has a file with the unsafe name {name[:200]!a}.")
        return replace(self.address, path=name)

    def size_of(self, files: Iterable[str]) -> int:
        return sum(self.sizes[name] for name in files)


def beside(name: str, other: str) -> str:
    return str(PurePosixPath(name).parent / other)


def open_repository(name: str, timeout: float = 30) -> Repository:
    address, client = Address.parse(name), HubClient(timeout)
    return Repository(client, pinned(client, address))


def pinned(client: HubClient, address: Address) -> Address:
    """The address with the commit that its revision names now."""
    route = f"models/{address.repository}/revision/{quote(address.revision, safe='')}"
    about = next(client.pages(route, "", address))
    commit = about.get("sha") if isinstance(about, dict) else None
    if not (isinstance(commit, str) and re.fullmatch("[0-9a-f]{40}", commit)):
        raise not_the_hub(address)
    return replace(address, revision=commit)


def derived_from(client: HubClient, base: Address) -> list[Address]:
    """The repositories whose model cards name the base, in any relation."""
    names: set[str] = set()
    for relation in _RELATIONS:
        query = urlencode({"filter": f"base_model:{relation}{base.repository}"})
        try:
            for page in client.pages("models", query, base):
                names.update(str(model["id"]) for model in page)
        except (KeyError, TypeError):
            raise not_the_hub(base) from None
    if not names:
        pinned(client, base)  # this tells a misspelt base from one that nobody declares
    return [Address(name) for name in sorted(names)]
