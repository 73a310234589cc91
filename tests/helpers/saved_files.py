"""A saved file's tensors, metadata and checksum, read without the package."""

import hashlib

from safetensors import safe_open


def contents(path):
    with safe_open(path, framework="pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118


def checksum(header, tensors):
    """As the manual gives it."""
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        dtype = str(tensor.dtype).removeprefix("torch.")
        digest.update(f"{name} {dtype} {list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()
