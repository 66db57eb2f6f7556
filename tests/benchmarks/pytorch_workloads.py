"""PyTorch programs of several kinds. Each function builds one, and returns its step.

For each line "NAME STEPS" on stdin, this runs the steps and prints the mean seconds of one. With
the argument "profile", they run under torch.profiler.
"""

import sys
import time
from contextlib import nullcontext
from functools import cache

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile


def training(model, inputs, labels, optimizer):
    optimizer = optimizer(model.cuda().parameters())
    inputs, labels = inputs.cuda(), labels.cuda()

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten()).backward()
        optimizer.step()

    return step


def language_model():
    layer = nn.TransformerEncoderLayer(256, nhead=4, dim_feedforward=1024, batch_first=True)
    layers = nn.TransformerEncoder(layer, 4)
    return nn.Sequential(nn.Embedding(1000, 256), layers, nn.Linear(256, 1000))


def small_operations():
    start = torch.randn(1024, device="cuda")

    def step():
        values = start
        for _ in range(50):
            values = torch.tanh(values * 0.5 + start)

    return step


def perceptron():
    layers = [each for _ in range(4) for each in (nn.Linear(256, 256), nn.ReLU())]
    inputs, labels = torch.randn(64, 256), torch.randint(256, (64,))
    return training(nn.Sequential(*layers), inputs, labels, torch.optim.Adam)


def convolutions():
    layers = [
        each
        for channels in (3, 32, 32, 32, 32, 32)
        for each in (nn.Conv2d(channels, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return training(model, torch.randn(16, 3, 32, 32), torch.randint(10, (16,)), torch.optim.SGD)


def transformer():
    words = torch.randint(1000, (16, 128))
    return training(language_model(), words, words, torch.optim.AdamW)


def decoding():
    model, words = language_model().cuda().eval(), [0] * 32

    @torch.no_grad()
    def step():
        words.append(model(torch.tensor([words[-32:]], device="cuda"))[0, -1].argmax().item())

    return step


def copies():
    pageable, pinned = torch.randn(4096), torch.randn(4096).pin_memory()

    def step():
        for _ in range(10):
            pinned.to("cuda", non_blocking=True).clone().cpu()
            pinned.copy_(pageable.cuda(), non_blocking=True)

    return step


def streams():
    matrices = {torch.cuda.Stream(): torch.randn(128, 128, device="cuda") for _ in range(4)}

    def step():
        main = torch.cuda.current_stream()
        for stream, matrix in matrices.items():
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                torch.relu(matrix @ matrix).sum()
            main.wait_stream(stream)

    return step


def graphs():
    operations, graph = small_operations(), torch.cuda.CUDAGraph()
    operations()
    with torch.cuda.graph(graph):
        operations()
    # The graph reads the tensor that `operations` keeps alive.
    return lambda inputs=operations: graph.replay()


def recurrent():
    cell, inputs = nn.LSTMCell(128, 128).cuda(), torch.randn(20, 32, 128, device="cuda")
    optimizer = torch.optim.RMSprop(cell.parameters())

    def step():
        state = None
        for each in inputs:
            state = cell(each, state)
        optimizer.zero_grad()
        state[0].square().mean().backward()
        nn.utils.clip_grad_norm_(cell.parameters(), 1)
        optimizer.step()

    return step


def clustering():
    points = torch.randn(4096, 16, device="cuda")
    centers = points[:32].clone()

    def step():
        nearest = torch.cdist(points, centers).argmin(1)
        sums = torch.zeros_like(centers).index_add_(0, nearest, points)
        centers.copy_(sums / torch.bincount(nearest, minlength=32).clamp(min=1)[:, None])
        points[nearest == 0].norm(dim=1).sort()

    return step


@cache
def step_of(name):
    return globals()[name]()


def seconds_for_each(name, steps):
    step = step_of(name)
    started = time.perf_counter()
    for _ in range(steps):
        with torch.cuda.nvtx.range(name):
            step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / steps


def answer(name, steps):
    step_of(name)
    with profile(activities=[ProfilerActivity.CUDA]) if "profile" in sys.argv else nullcontext():
        seconds_for_each(name, 1 + steps // 5)
        return seconds_for_each(name, steps)


if __name__ == "__main__":
    for name, steps in map(str.split, sys.stdin):
        print(answer(name, int(steps)), flush=True)
