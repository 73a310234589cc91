"""The release's number, which the package's metadata and its files take from here."""

__version__ = "0.3.0"
