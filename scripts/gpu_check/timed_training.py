"""timed_training.py DIR RANK RANKS: one rank that times PyTorch's steps on request.

It speaks as timed_collectives.cu does, for the operations ddp, fsdp and experts. A step counts as
wrong if the ranks' parameters differ after it, or if a token comes back changed.
"""

import sys
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

WIDTH, LAYERS, BATCH = 2048, 4, 64
# Each rank routes this many tokens, of which the first expert gets from a half to nine tenths.
TOKENS = (4096, 256, 1024, 64, 2048)
SKEWS = (0.5, 0.9, 0.7)

Step = Callable[[int], None]
# Returns the number of wrong results.
Check = Callable[[], int]


def layers() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(LAYERS))
    return nn.Sequential(*blocks).cuda()


def training(model: nn.Module) -> tuple[Step, Check]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(1 + dist.get_rank())
    inputs, targets = torch.randn(2, BATCH, WIDTH, device="cuda")

    def step(_: int) -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    def check() -> int:
        with torch.no_grad():
            own = model(torch.ones_like(inputs))
        first = own.clone()
        dist.broadcast(first, 0)
        return int((own != first).sum())

    return step, check


def ddp() -> tuple[Step, Check]:
    return training(nn.parallel.DistributedDataParallel(layers(), device_ids=[0]))


def fsdp() -> tuple[Step, Check]:
    model = layers()
    for block in model:
        fully_shard(block)
    return training(fully_shard(model))


def experts() -> tuple[Step, Check]:
    """Exchanges the counts, sends each token to its expert's rank, and brings the results back."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokens = torch.randn(max(TOKENS), WIDTH, device="cuda", dtype=torch.bfloat16)
    wrong = torch.zeros((), device="cuda", dtype=torch.int64)

    def step(number: int) -> None:
        total = TOKENS[(number + rank) % len(TOKENS)]
        others = int(total * (1 - SKEWS[number % len(SKEWS)])) // (ranks - 1)
        sent = [total - others * (ranks - 1), *[others] * (ranks - 1)]
        counts = torch.empty(ranks, device="cuda", dtype=torch.int64)
        dist.all_to_all_single(counts, torch.tensor(sent, device="cuda"))
        received = counts.tolist()
        routed, results = tokens.new_empty(sum(received), WIDTH), torch.empty_like(tokens[:total])
        dist.all_to_all_single(routed, tokens[:total], received, sent)
        dist.all_to_all_single(results, -routed, sent, received)
        wrong.add_((results != -tokens[:total]).sum())

    return step, lambda: int(wrong)


@cache
def prepare(operation: str) -> tuple[Step, Check]:
    return {"ddp": ddp, "fsdp": fsdp, "experts": experts}[operation]()


def main() -> None:
    directory, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    torch.cuda.set_device(0)
    store, limit = f"file://{directory}/store", timedelta(seconds=30)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=ranks, timeout=limit)
    for line in sys.stdin:
        operation, _, warm_ups, iterations = line.split()
        step, check = prepare(operation)
        for number in range(int(warm_ups)):
            step(number)
        dist.all_reduce(torch.zeros(1, device="cuda"))
        torch.cuda.synchronize()
        began = time.perf_counter()
        for number in range(int(iterations)):
            step(number)
        torch.cuda.synchronize()
        took = (time.perf_counter() - began) / int(iterations)
        print(f"took {took:.9f} {check()}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
