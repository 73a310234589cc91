"""The programs behind docs/guides/. A guide's Python blocks are lines of its program."""
