"""Fit one posterior from several processes, each reading its own share of the data.

    torchrun --standalone --nproc-per-node 2 -m experiments.checks.distributed

Add `--device cuda` for one GPU per process and NCCL; the default is the CPU and gloo. The network
is untrained and the images are noise: the run shows the calls, and checks the result against a fit
in one process.
"""

import argparse
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import subnetlap as sl
from experiments.shared.models import lenet


def main(arguments: Sequence[str] | None = None) -> None:
    """Join the processes that torchrun started, each on its own device."""
    parser = argparse.ArgumentParser(description="Fit one posterior from several processes.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--examples", type=int, default=1001)
    parser.add_argument("--size", type=int, default=200, help="weights in the subnet")
    parser.add_argument("--quick", action="store_true", help="21 examples and 10 weights")
    options = parser.parse_args(arguments)
    if options.quick:
        options.examples = 21
        options.size = 10
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --standalone --nproc-per-node 2 -m ...")

    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    try:
        run(device, options.examples, options.size)
    finally:
        dist.destroy_process_group()


def run(device: torch.device, examples: int, size: int) -> None:
    """Fit on shards, and let the first rank compare that with a fit on all the data."""
    torch.manual_seed(0)  # every rank needs the same weights
    model = lenet().to(device)
    dataset = TensorDataset(torch.randn(examples, 1, 28, 28), torch.randint(10, (examples,)))

    # The sampler pads the shards to one length, and the fit leaves that padding out.
    shard = DataLoader(dataset, batch_size=128, sampler=DistributedSampler(dataset))
    laplace = sl.fit(model, shard, "classification", subnet=size, group=dist.group.WORLD)

    # Every rank now has the whole posterior, and can tune, predict or save by itself.
    if dist.get_rank() == 0:
        whole = DataLoader(dataset, batch_size=128)
        expected = sl.fit(model, whole, "classification", laplace.subnet).precision()
        error = float((laplace.precision() - expected).norm() / expected.norm())
        print(f"{dist.get_world_size()} ranks on {dist.get_backend()}: {laplace}")
        print(f"Relative difference from the precision of one process: {error:.1e}")
        if not error < 1e-4:
            raise SystemExit("That is more than float32 rounding explains.")


if __name__ == "__main__":
    main()
