"""Copies that the keeper never sees: requests, parcels, and reading their bits from a leak."""
