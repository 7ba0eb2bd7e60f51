"""Fingerprints and Sanitizer in a stock job of NVIDIA FLARE. Needs the [flare] extra."""

from fedseal.flare.recipes import add_fingerprints, add_sanitizer

__all__ = ["add_fingerprints", "add_sanitizer"]
