"""SHIM: this is in cpu/pages.py."""

from ..cpu.pages import mostly_zeros as mostly_zeros  # SHIM
