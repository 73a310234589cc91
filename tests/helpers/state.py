"""Checks that a call leaves the user's model and the global random state as they were."""

import random
from contextlib import contextmanager

import numpy as np
import torch


def snapshot(model):
    """A flat dict from a readable label to one comparable fact."""
    facts = _global_facts()
    for path, module in model.named_modules(remove_duplicate=False):
        path = path or "<model>"
        facts[f"{path}: identity"] = _Same(module)
        facts[f"{path}: type"] = type(module)
        facts[f"{path}: training"] = module.training
        facts[f"{path}: attribute names"] = sorted(vars(module))
        facts[f"{path}: hooks"] = _hooks(module)
        for name, value in vars(module).items():
            # Pruning rebinds such an attribute in every forward, so only its value is fixed.
            if isinstance(value, torch.Tensor):
                facts[f"{path}.{name}: value"] = _Bits(value)
    for kind, tensors in [
        ("parameter", list(model.named_parameters(remove_duplicate=False))),
        ("buffer", list(model.named_buffers(remove_duplicate=False))),
    ]:
        facts[f"{kind} order"] = [name for name, _ in tensors]
        for name, tensor in tensors:
            facts |= {f"{name}: {key}": fact for key, fact in _tensor_facts(tensor).items()}
    return facts


def assert_unchanged(model, before):
    """Fail with the label of each fact that differs from the snapshot `before`."""
    after = snapshot(model)
    changed = [
        label
        for label in before | after
        if label not in before or label not in after or before[label] != after[label]
    ]
    assert not changed, f"the call changed {changed}"


@contextmanager
def unchanged(model):
    """Assert that the block changes nothing. To test an error, put `pytest.raises` inside it."""
    before = snapshot(model)
    yield
    assert_unchanged(model, before)


class _Same:
    """Equal by identity. Holds the object, so that its id cannot be reused."""

    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return isinstance(other, _Same) and self.value is other.value


class _Bits:
    """Equal when two tensors have the same dtype, device, shape and entries, NaN included."""

    def __init__(self, tensor):
        self.kind = (tensor.dtype, tensor.device, tensor.shape)
        self.value = tensor.detach().to_dense().clone()

    def __eq__(self, other):
        if not isinstance(other, _Bits) or self.kind != other.kind:
            return False
        a, b = self.value, other.value
        return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _tensor_facts(tensor):
    grad = tensor.grad if tensor.is_leaf else None
    return {
        "identity": _Same(tensor),
        "value": _Bits(tensor),
        "strides": tensor.stride(),
        "requires_grad": tensor.requires_grad,
        "is_leaf": tensor.is_leaf,
        "grad": None if grad is None else (_Same(grad), _Bits(grad)),
        "hooks": [*(tensor._backward_hooks or ()), *(tensor._post_accumulate_grad_hooks or ())],
        "attribute names": sorted(vars(tensor)),
    }


def _hooks(owner):
    tables = vars(owner).items()
    return {
        name: list(table) for name, table in tables if "hook" in name and hasattr(table, "keys")
    }


def _global_facts():
    _, keys, *position = np.random.get_state()
    facts = {
        "global module hooks": _hooks(torch.nn.modules.module),
        "grad mode": torch.is_grad_enabled(),
        "torch random state": _Bits(torch.get_rng_state()),
        "NumPy random state": (keys.tobytes(), position),
        "Python random state": random.getstate(),
    }
    if torch.cuda.is_initialized():
        facts["CUDA random state"] = [_Bits(state) for state in torch.cuda.get_rng_state_all()]
    return facts
