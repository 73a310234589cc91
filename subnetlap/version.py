"""The release's number, which the package's metadata takes from here."""

__version__ = "0.3.0"
"""The number of this release."""
