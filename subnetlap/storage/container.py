"""One safetensors file with a JSON header, a version and a checksum, written atomically."""

import errno
import hashlib
import json
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import CheckpointError, SubnetlapError
from ..support.devices import CPU
from ..types import FilePath

FORMAT = "subnetlap"
VERSION = 2


def write_file(
    path: FilePath, version: int, header: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    stored = {name: tensor.detach().to(CPU).contiguous() for name, tensor in tensors.items()}
    text = json.dumps(header, default=lambda value: value.tolist())  # NumPy's and torch's numbers
    metadata = {"format": FORMAT, "version": str(version), "header": text}
    _replace_file(Path(path), stored, metadata | {"sha256": _digest(text, stored)})


def read_file(path: FilePath) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the tensors."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no saved posterior at {path}.")
    try:
        return _checked_contents(path)
    except SubnetlapError:
        raise
    except (SafetensorError, KeyError, ValueError) as error:
        how = f"it is truncated, or not a whole safetensors file ({error!r})"
        raise damaged(path, how) from error


def _checked_contents(path: FilePath) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with safe_open(path, framework="pt") as file, CPU:
        metadata = file.metadata() or {}
        _check_version(metadata, path)
        # Copies, so that the posterior does not depend on the file staying as it is.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if _digest(metadata["header"], tensors) != metadata["sha256"]:
        raise damaged(path, "its header disagrees with its tensors, as their checksum shows")
    try:
        return json.loads(metadata["header"]), tensors
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its header cannot be read as JSON ({error})") from None


def _check_version(metadata: dict[str, str], path: FilePath) -> None:
    if metadata.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not a saved posterior; was it written by Laplace.save?")
    if (version := int(metadata["version"])) > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, which is newer than this release's {VERSION}; "
            "upgrade subnetlap."
        )
    if version < 1:
        raise damaged(path, f"there is no format version {version}")


def _digest(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        dtype = str(tensor.dtype).removeprefix("torch.")
        digest.update(f"{name} {dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _replace_file(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write beside the target and rename, so that the name always points at a whole file."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: its folder does not exist.")
    # The name itself may be as long as the file system allows.
    draft = path.with_name(f".{path.name[:32]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        draft.touch()
        # safetensors would make the file private.
        mode = (path if path.is_file() else draft).stat().st_mode
        save_file(tensors, draft, metadata)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        os.replace(draft, path)
    except SafetensorError as error:
        found = re.search(r"os error (\d+)", str(error))
        code = int(found[1]) if found else errno.EIO
        raise OSError(code, os.strerror(code) if found else str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def damaged(path: FilePath, how: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {how}. Restore it from a copy, or fit again.")
