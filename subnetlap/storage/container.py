"""One safetensors file with a JSON header, a version and a checksum, written atomically."""

import errno
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save, save_file
from torch import Tensor

from ..errors import CheckpointError, SubnetlapError
from ..support.devices import CPU
from ..types import FilePath
from ..version import __version__

FORMAT = "subnetlap"
VERSION = 3  # the newest that this release can read

Json: TypeAlias = Any  # whatever a header may hold, before it is checked
Contents: TypeAlias = tuple[dict[str, Json], dict[str, Tensor]]  # the header, and the tensors


class _FolderError(SubnetlapError, IsADirectoryError):
    """Also what the system would raise, for callers who catch an `OSError`."""


def write_file(
    path: FilePath, version: int, header: Mapping[str, Json], tensors: Mapping[str, Tensor]
) -> None:
    """Write beside the target and rename, so that the name always points at a whole file."""
    if os.fspath(path).endswith(("/", os.sep)) or Path(path).is_dir():
        example = Path(path, "posterior.safetensors")
        raise _FolderError(f"Cannot save to {path}: it is a folder. Name a file, as in {example}.")
    path = Path(path).resolve()
    stored, metadata = _seal(version, header, tensors)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: its folder does not exist.")
    # The name itself may be as long as the file system allows.
    draft = path.with_name(f".{path.name[:32]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        draft.touch()
        # safetensors would make the file private.
        mode = (path if path.is_file() else draft).stat().st_mode
        save_file(stored, draft, metadata)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        os.replace(draft, path)
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        if code is None:
            raise OSError(errno.EIO, str(error), str(path)) from error
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(version: int, header: Mapping[str, Json], tensors: Mapping[str, Tensor]) -> bytes:
    """Return the bytes that `write_file` would write."""
    return save(*_seal(version, header, tensors))


def read_file(path: FilePath) -> Contents:
    """Read a file's header and tensors, on the CPU, and check its version and checksum."""
    if not Path(path).is_file():
        cause = ", which is a folder; name the file in it" if Path(path).is_dir() else ""
        raise FileNotFoundError(f"There is no saved posterior at {path}{cause}.")
    with _parsing(path), safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
        _check_version(metadata, path)
        # Copies, so that the posterior does not depend on the file staying as it is.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return _unseal(metadata, tensors, path), tensors


def read_bytes(data: bytes, source: str) -> Contents:
    """Do as `read_file` with a file's bytes. `source` names them in errors."""
    with _parsing(source):
        tensors = load(data)
        # safetensors gives the metadata of files alone. Its table follows 8 bytes of length.
        length = int.from_bytes(data[:8], "little")
        metadata = json.loads(data[8 : 8 + length]).get("__metadata__") or {}
        _check_version(metadata, source)
        return _unseal(metadata, tensors, source), tensors


def damaged(source: FilePath, how: str) -> CheckpointError:
    """Make the error for a file that no release wrote as it is."""
    return CheckpointError(f"{source} is damaged: {how}. Restore it from a copy, or fit again.")


def _seal(
    version: int, header: Mapping[str, Json], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata as safetensors takes them."""
    stored = {name: tensor.detach().to(CPU).contiguous() for name, tensor in tensors.items()}
    text = json.dumps(header, default=lambda value: value.tolist())  # NumPy's and torch's numbers
    metadata = {"format": FORMAT, "version": str(version), "header": text}
    return stored, metadata | {"sha256": _digest(text, stored)}


def _unseal(metadata: dict[str, str], tensors: dict[str, Tensor], source: FilePath) -> Json:
    """Return the header, if the checksum holds."""
    if _digest(metadata["header"], tensors) != metadata["sha256"]:
        raise damaged(source, "its header disagrees with its tensors, as their checksum shows")
    try:
        return json.loads(metadata["header"])
    except (ValueError, RecursionError) as error:
        raise damaged(source, f"its header cannot be read as JSON ({error})") from None


@contextmanager
def _parsing(source: FilePath) -> Iterator[None]:
    """Make tensors on the CPU, and report what cannot be parsed as damage."""
    try:
        with CPU:
            yield
    except SubnetlapError:
        raise
    except (SafetensorError, KeyError, ValueError) as error:
        how = f"it is truncated, or not a whole safetensors file ({error!r})"
        raise damaged(source, how) from error


def _check_version(metadata: dict[str, str], source: FilePath) -> None:
    if metadata.get("format") != FORMAT:
        raise CheckpointError(f"{source} is not a saved posterior; was it written by Laplace.save?")
    version = int(metadata["version"])
    if version > VERSION:
        raise CheckpointError(
            f"{source} has format version {version}, which is newer than the {VERSION} that "
            f"subnetlap {__version__} reads; upgrade subnetlap."
        )
    if version < 1:
        raise damaged(source, f"there is no format version {version}")


def _digest(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        dtype = str(tensor.dtype).removeprefix("torch.")
        digest.update(f"{name} {dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
