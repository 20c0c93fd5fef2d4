"""ddp.py DIR STEPS: one rank of a deterministic training run under mpirun.

Writes each step's loss to DIR/losses-RANK.json. Each rank has data of its own, so every
loss after the first depends on the gradients that crossed the network.
"""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 2048
BATCH = 64


def train(rank: int, device: torch.device, steps: int) -> list[float]:
    torch.manual_seed(0)
    # 34 MB of gradients: more than one of DDP's buckets.
    layers = nn.Sequential(
        nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 8)
    )
    model = nn.parallel.DistributedDataParallel(layers.to(device), device_ids=[device.index])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    generator = torch.Generator().manual_seed(1 + rank)
    inputs = torch.randn(BATCH, WIDTH, generator=generator).to(device)
    targets = torch.randn(BATCH, 8, generator=generator).to(device)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    directory = Path(sys.argv[1])
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    device = torch.device("cuda", 0)
    torch.cuda.set_device(device)
    torch.use_deterministic_algorithms(True)
    dist.init_process_group(
        "nccl",
        init_method=f"file://{directory}/store",
        rank=rank,
        world_size=int(os.environ["OMPI_COMM_WORLD_SIZE"]),
        timeout=timedelta(seconds=45),
    )
    losses = train(rank, device, int(sys.argv[2]))
    (directory / f"losses-{rank}.json").write_text(json.dumps(losses))
    print(f"rank {rank}: PyTorch {torch.__version__}, losses {losses}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
