"""Reading fingerprints from a suspect's answers: scores, labels or generated text."""

from fedseal.fingerprints.queries.by_queries import trace_queries
from fedseal.fingerprints.queries.opening import QueryOptions

__all__ = ["QueryOptions", "trace_queries"]
