"""A posterior as one file, and on another device. docs/file-format.md describes the file."""
