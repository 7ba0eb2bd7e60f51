"""A keeper and its recipients, for the tests of parcels."""

import json
from pathlib import Path

from safetensors.torch import save_file

import fedseal
from fedseal.disputes.claims import load_claim
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.parcels import protocol
from fedseal.parcels.documents import load_request
from fedseal.parcels.protocol import Choice
from fedseal.parcels.requesting import signed_request
from fedseal.parcels.secret_file import load_secret
from fedseal.simulation.attacks.staging import staged_copy
from fedseal.storage import write_document


class Parties:
    """Each recipient's request, parcel and copy lie in a folder of their own under `root`."""

    def __init__(self, root: Path, model):
        """`model` is a file, a folder or a state dict."""
        self.root, self.keys, self.model = root, root / "keys", model
        self.requests = {}
        if not isinstance(model, Path):
            self.model = root / "model.safetensors"
            save_file(model, self.model)

    def ask(self, name, **options):
        folder = self.root / f"asked-{len(list(self.root.glob('asked-*')))}"
        self.requests[name] = fedseal.request(name, folder, **options)
        return self.requests[name]

    def pack(self, asked, **options):
        folder = asked.file.parent / "sent"
        release = fedseal.issue_parcels(self.model, asked.file, self.keys, folder, **options)
        return next(iter(release.copies.values()))

    def pack_spoiled(self, asked, versions, monkeypatch):
        """As a cheating keeper signs it, with these versions of blocks under a wrong key."""
        send = protocol.send

        def spoiling(points, context):
            *rest, keys = send(points, context)
            for block, bit in versions.items():
                keys[2 * block + bit] = bytes(32)
            return *rest, keys

        with monkeypatch.context() as patch:
            patch.setattr(protocol, "send", spoiling)
            return self.pack(asked)

    def deliver(self, name, **options):
        """Where the recipient's copy is."""
        asked = self.ask(name)
        parcel = self.pack(asked, **options)
        return fedseal.unpack(parcel, asked.secret, asked.file.parent / "copy").copy

    @property
    def public_keys(self):
        return {name: asked.public_key for name, asked in self.requests.items()}

    def claim(self, suspect, **options):
        return fedseal.claim(suspect, self.root / "leak.claim", keys=self.keys, **options)

    def judge(self, suspect, **options):
        """The last claim, by an arbiter who has every recipient's key."""
        options = {"recipient_keys": self.public_keys} | options
        return fedseal.judge(self.root / "leak.claim", suspect, **options)

    def disclose(self, name, filing):
        out = self.root / f"{name}.disclosure"
        return fedseal.disclose(self.requests[name].secret, filing.readings[name], out)

    def forge(self, **changes):
        """Signs the last claim again, with other evidence against its first accused."""
        claim, models = load_claim(self.root / "leak.claim")
        first, *others = claim.grounds.copies
        first = first.model_copy(update={"evidence": first.evidence.model_copy(update=changes)})
        grounds = claim.grounds.model_copy(update={"copies": (first, *others)})
        forged = claim.model_copy(update={"grounds": grounds})
        forged.signed(KeeperFolder(self.keys).secret).save(self.root / "leak.claim", models)

    def bits_of(self, name):
        return load_secret(self.requests[name].secret).choice.bits

    def copy_with(self, name, bits):
        """What the keeper can make alone: the copy that a recipient with these bits would have."""
        return staged_copy(self.keys, self.requests[name].sha256, bits)


def commit_to(asked, bits):
    """Replaces a request by a well signed one for other digits, which need not be bits."""
    own = load_secret(asked.secret)
    choice = Choice(bits, own.choice.scalars)
    signed = signed_request(load_request(asked.file).terms, choice, own.signing_secret)
    write_document(asked.file, signed.plain())
    own.model_copy(update={"request": signed}).save(asked.secret)
    return choice


def edited(file, **changes):
    """A copy of a JSON file with other values."""
    (other := file.with_name(f"edited-{file.name}")).write_text(
        json.dumps(json.loads(file.read_text()) | changes)
    )
    return other
