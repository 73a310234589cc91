"""SHIM: this is in cpu/products.py."""

from ..cpu.products import linear, matmul, suits_onednn  # noqa: F401  # SHIM
