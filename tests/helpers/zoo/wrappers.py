"""Wrappers that hide the layers from hooks or from tracing."""

import os
import sys
import tempfile
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch import distributed, nn

from tests.helpers.zoo.case import Case, Net, head, inputs, mlp


def _plain():
    return mlp(), inputs(5)


def _own_forward():
    def run(self, x):
        return self.head(self.layer(x).tanh())

    return Net(run, layer=nn.Linear(5, 5), head=head()).eval(), inputs(5)


def _compiled(model, x):
    torch.compiler.reset()  # else earlier builds use up the limit on recompilations
    model = torch.compile(model, backend="eager")
    model(x)
    return model


def _data_parallel(model, x):
    wrapper = nn.DataParallel(model, device_ids=[x.device] if x.is_cuda else None)
    if not x.is_cuda:  # on a machine with a GPU, the constructor moves the model there
        wrapper.device_ids = []
    return wrapper.to(x.device)


def _distributed(model, x):
    return nn.parallel.DistributedDataParallel(model)


@contextmanager
def _one_rank_group(device):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, loopback):
        store = distributed.FileStore(os.path.join(folder, "store"), 1)
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            yield
        finally:
            distributed.destroy_process_group()


def _scripted(model, x):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, but still in use
        return torch.jit.script(model)


def _traced(model, x):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(model, x)


VARIANTS = [
    Case("compiled_after_warm_up", _own_forward, finish=_compiled),
    Case("data_parallel", _plain, finish=_data_parallel),
    Case("distributed_data_parallel", _plain, finish=_distributed, context=_one_rank_group),
    Case("torchscript_scripted", _plain, finish=_scripted),
    Case("torchscript_traced", _plain, finish=_traced),
]
