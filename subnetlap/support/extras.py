"""Importing a library that only some calls need."""

from importlib import import_module
from types import ModuleType


def import_extra(module: str, user: str) -> ModuleType:
    """Import `module`, or raise an ImportError that names its `user` and the cure."""
    library = module.partition(".")[0]
    try:
        import_module(library)
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{user} needs {library}: pip install {library}") from error
