"""Both schemes on Flower's Message API. Needs the [flower] extra."""

from fedseal.flower.fingerprints import FingerprintStrategy
from fedseal.flower.node import Site, add_key_delivery, robwe_client_app
from fedseal.flower.robwe import RobWEStrategy
from fedseal.flower.sanitizer import SanitizerStrategy

__all__ = [
    "FingerprintStrategy",
    "RobWEStrategy",
    "SanitizerStrategy",
    "Site",
    "add_key_delivery",
    "robwe_client_app",
]
