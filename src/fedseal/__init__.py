"""Prove who owns, who helped train and who leaked a model made by federated learning.

These names and those of `fedseal.flare` and `fedseal.flower` are the public API. Every other module
is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedseal.data.sample_data import sample_data as sample_data
    from fedseal.disputes.filing import Filing as Filing
    from fedseal.disputes.filing import claim as claim
    from fedseal.disputes.finding import Finding as Finding
    from fedseal.disputes.finding import Ruling as Ruling
    from fedseal.disputes.judging import judge as judge
    from fedseal.disputes.stamping import stamp as stamp
    from fedseal.errors import CannotCheck as CannotCheck
    from fedseal.errors import FedsealError as FedsealError
    from fedseal.federation.messages import Broadcast as Broadcast
    from fedseal.federation.messages import Receipt as Receipt
    from fedseal.federation.messages import Upload as Upload
    from fedseal.fingerprints.cost import Cost as Cost
    from fedseal.fingerprints.deliveries import Delivery as Delivery
    from fedseal.fingerprints.issuing import Fingerprinter as Fingerprinter
    from fedseal.fingerprints.ledger import Ledger as Ledger
    from fedseal.fingerprints.ledger import copies as copies
    from fedseal.fingerprints.releases import Release as Release
    from fedseal.fingerprints.releases import issue as issue
    from fedseal.fingerprints.result import Leak as Leak
    from fedseal.fingerprints.result import Trace as Trace
    from fedseal.fingerprints.scanning.rows import Scan as Scan
    from fedseal.fingerprints.scanning.rows import Scanned as Scanned
    from fedseal.fingerprints.scanning.scan import scan as scan
    from fedseal.fingerprints.tracing import trace as trace
    from fedseal.parcels.disclosing import Disclosed as Disclosed
    from fedseal.parcels.disclosing import disclose as disclose
    from fedseal.parcels.offering import Offer as Offer
    from fedseal.parcels.offering import offer as offer
    from fedseal.parcels.packing import issue_parcels as issue_parcels
    from fedseal.parcels.requesting import Request as Request
    from fedseal.parcels.requesting import request as request
    from fedseal.parcels.unpacking import Unpacked as Unpacked
    from fedseal.parcels.unpacking import unpack as unpack
    from fedseal.registry.registration import Registration as Registration
    from fedseal.registry.timestamps import Timestamp as Timestamp
    from fedseal.schemes.robwe.checks import check_model as check_model
    from fedseal.schemes.robwe.client import RobWEClient as RobWEClient
    from fedseal.schemes.robwe.server import RobWEServer as RobWEServer
    from fedseal.schemes.sanitizer.finished import Sanitized as Sanitized
    from fedseal.schemes.sanitizer.finished import sanitize as sanitize
    from fedseal.schemes.sanitizer.searching import FoundBackdoor as FoundBackdoor
    from fedseal.schemes.sanitizer.server import Sanitizer as Sanitizer
    from fedseal.simulation.experiment.attacking import attack as attack
    from fedseal.simulation.experiment.directory import export as export
    from fedseal.simulation.experiment.predicting import predict as predict
    from fedseal.simulation.experiment.reporting import report as report
    from fedseal.simulation.experiment.runner import run as run
    from fedseal.simulation.reproduce.reproducing import Reproduction as Reproduction
    from fedseal.simulation.reproduce.reproducing import paper_tables as paper_tables
    from fedseal.simulation.reproduce.reproducing import reproduce as reproduce
    from fedseal.verification.verdict import Verdict as Verdict
    from fedseal.verification.verifying import verify as verify
    from fedseal.watermarks.count import Count as Count
    from fedseal.watermarks.queries import DetectionRates as DetectionRates

# Imported on first use, because Flower starts a new process for every message.
_HOMES = {
    "Broadcast": "federation.messages",
    "CannotCheck": "errors",
    "Cost": "fingerprints.cost",
    "Count": "watermarks.count",
    "Delivery": "fingerprints.deliveries",
    "DetectionRates": "watermarks.queries",
    "Disclosed": "parcels.disclosing",
    "FedsealError": "errors",
    "Filing": "disputes.filing",
    "Finding": "disputes.finding",
    "Fingerprinter": "fingerprints.issuing",
    "FoundBackdoor": "schemes.sanitizer.searching",
    "Leak": "fingerprints.result",
    "Ledger": "fingerprints.ledger",
    "Offer": "parcels.offering",
    "Receipt": "federation.messages",
    "Registration": "registry.registration",
    "Release": "fingerprints.releases",
    "Reproduction": "simulation.reproduce.reproducing",
    "Request": "parcels.requesting",
    "RobWEClient": "schemes.robwe.client",
    "RobWEServer": "schemes.robwe.server",
    "Ruling": "disputes.finding",
    "Sanitized": "schemes.sanitizer.finished",
    "Sanitizer": "schemes.sanitizer.server",
    "Scan": "fingerprints.scanning.rows",
    "Scanned": "fingerprints.scanning.rows",
    "Timestamp": "registry.timestamps",
    "Trace": "fingerprints.result",
    "Unpacked": "parcels.unpacking",
    "Upload": "federation.messages",
    "Verdict": "verification.verdict",
    "attack": "simulation.experiment.attacking",
    "check_model": "schemes.robwe.checks",
    "claim": "disputes.filing",
    "copies": "fingerprints.ledger",
    "disclose": "parcels.disclosing",
    "export": "simulation.experiment.directory",
    "issue": "fingerprints.releases",
    "issue_parcels": "parcels.packing",
    "judge": "disputes.judging",
    "offer": "parcels.offering",
    "paper_tables": "simulation.reproduce.reproducing",
    "predict": "simulation.experiment.predicting",
    "report": "simulation.experiment.reporting",
    "reproduce": "simulation.reproduce.reproducing",
    "request": "parcels.requesting",
    "run": "simulation.experiment.runner",
    "sample_data": "data.sample_data",
    "sanitize": "schemes.sanitizer.finished",
    "scan": "fingerprints.scanning.scan",
    "stamp": "disputes.stamping",
    "trace": "fingerprints.tracing",
    "unpack": "parcels.unpacking",
    "verify": "verification.verifying",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedseal' has no attribute '{name}'")
    return getattr(import_module(f"fedseal.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
