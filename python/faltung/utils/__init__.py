"""Holds `data`, where scripts written for PyTorch look for it."""

from faltung.utils import data

__all__ = ["data"]
