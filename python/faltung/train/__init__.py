"""A training loop, and tools to measure a model."""

from faltung.train._evaluate import accuracy, evaluate
from faltung.train._fit import fit
from faltung.train._history import History
from faltung.train._summary import LayerSummary, Summary, summary

__all__ = ["History", "LayerSummary", "Summary", "accuracy", "evaluate", "fit", "summary"]
