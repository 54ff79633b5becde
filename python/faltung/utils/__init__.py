"""Holds `checkpoint` and `data`, where scripts written for PyTorch look for them."""

from faltung.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
