"""The signed requests that a keeper has answered. They lie in its folder, under their hashes."""

from pathlib import Path

from fedseal.errors import FedsealError
from fedseal.fingerprints.deliveries import Delivery
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.parcels.documents import SignedRequest, read_document
from fedseal.storage import write_document


def keep_request(keeper: KeeperFolder, request: SignedRequest) -> None:
    write_document(_path(keeper, request.digest.hex()), request.plain())


def request_behind(keeper: KeeperFolder, delivery: Delivery) -> SignedRequest:
    path = _path(keeper, delivery.request or "")
    request = read_document(SignedRequest, path, "request")
    if request.digest.hex() != delivery.request or request.fault():
        raise FedsealError(f"The request {path} is damaged. Restore it from a copy.")
    return request


def require_unanswered(keeper: KeeperFolder, request: SignedRequest) -> None:
    if request.digest.hex() in (delivery.request for delivery in keeper.deliveries):
        raise FedsealError(
            f"The request of '{request.terms.recipient}' has been answered, and each gets one "
            "parcel. Send that parcel again, or ask for a new request."
        )


def _path(keeper: KeeperFolder, sha256: str) -> Path:
    return keeper.path / "requests" / f"{sha256}.request"
