"""Reading fingerprints from a suspect's answers: scores, labels or generated text."""

from fedseal.fingerprints.queries.by_queries import trace_queries
from fedseal.fingerprints.queries.opening import QueryOptions, is_only_answers

__all__ = ["QueryOptions", "is_only_answers", "trace_queries"]
