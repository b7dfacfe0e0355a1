"""Two processes on this machine's CPU, joined by gloo."""

import datetime
import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.support.calls import python

RANKS = 2


def on_two_ranks(function, folder):
    """What `function(mesh, folder)`, from the top level of a module, returns on each."""
    environment = {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "CUDA_VISIBLE_DEVICES": "",
    }

    def run(rank):
        python("-m", __name__, function.__module__, function.__name__, folder, rank, **environment)

    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(run, range(RANKS)))
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def main(module, name, folder, rank):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(0, 120)
    )
    function = getattr(importlib.import_module(module), name)
    torch.save(function(init_device_mesh("cpu", (RANKS,)), folder), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads, which DDP and FSDP2 keep, sometimes abort Python's own exit


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
