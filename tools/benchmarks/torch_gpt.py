"""The PyTorch side of the step benchmark: the same GPT, with fused attention and fused AdamW."""

import argparse
import contextlib
import itertools
import os
import tempfile
from typing import Any

import torch
from harness import SHAPES, Shape
from torch import nn
from torch.nn import functional


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.norm1, self.norm2 = nn.LayerNorm(shape.hidden), nn.LayerNorm(shape.hidden)
        self.qkv, self.out = nn.Linear(shape.hidden, 3 * shape.hidden), nn.Linear(shape.hidden, shape.hidden)
        self.up, self.down = nn.Linear(shape.hidden, 4 * shape.hidden), nn.Linear(4 * shape.hidden, shape.hidden)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, x: Any) -> Any:
        packed = self.qkv(self.norm1(x)).split(self.shape.hidden, dim=2)
        q, k, v = (part.unflatten(2, (self.shape.heads, -1)).transpose(1, 2) for part in packed)
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=self.shape.dropout, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh")))


class GPT(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.words = nn.Embedding(shape.vocabulary, shape.hidden)
        self.positions = nn.Parameter(torch.empty(shape.seq_len, shape.hidden))
        self.dropout = nn.Dropout(shape.dropout)
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.hidden)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Any, labels: Any) -> Any:
        x = self.norm(self.blocks(self.dropout(self.words(tokens) + self.positions)))
        return functional.cross_entropy(functional.linear(x, self.words.weight).flatten(0, 1), labels.flatten())


def train(rank: int, flags: argparse.Namespace, rendezvous: str) -> None:
    shape = SHAPES[flags.shape]
    model = GPT(shape)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)
    if flags.workers > 1:
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=flags.workers)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    forward = torch.compile(model) if flags.compiled else model
    for step in itertools.count(1):
        for remaining in reversed(range(flags.micro_batches)):
            window = torch.randint(shape.vocabulary, (shape.batch, shape.seq_len + 1))
            with model.no_sync() if remaining and flags.workers > 1 else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=flags.autocast):
                    loss = forward(window[:, :-1].contiguous(), window[:, 1:].contiguous())
                loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"global step {step}, loss: {loss.item()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--autocast", action="store_true", help="To bfloat16.")
    parser.add_argument("--workers", type=int, default=1, help="Above 1: DDP over Gloo, with one thread each.")
    parser.add_argument("--micro_batches", type=int, default=1, help="For each worker.")
    flags = parser.parse_args()
    if flags.workers == 1:
        train(0, flags, "")
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (flags, f"{folder}/rendezvous"), flags.workers)


if __name__ == "__main__":
    main()
