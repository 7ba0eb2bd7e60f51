"""Fingerprints and both schemes on Flower's Message API. Needs the [flower] extra."""

from fedseal.flower.fingerprints import FingerprintStrategy
from fedseal.flower.node import add_identity, add_key_delivery, node_identity
from fedseal.flower.site import Site, robwe_client_app
from fedseal.flower.strategies import RobWEStrategy, SanitizerStrategy

__all__ = [
    "FingerprintStrategy",
    "RobWEStrategy",
    "SanitizerStrategy",
    "Site",
    "add_identity",
    "add_key_delivery",
    "node_identity",
    "robwe_client_app",
]
