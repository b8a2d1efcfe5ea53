"""The jobs of faults.py, healthy.py and styles.py with every tensor on the GPU, and some that only a GPU has.

python on_cuda.py [FILE] CASE ...
"""

import os
import runpy
import sys

import torch
from driver import main, update
from styles import Net, loss_of


def on_a_side_stream():
    model, stream = Net(), torch.cuda.Stream()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.cuda.synchronize()
    while True:
        with torch.cuda.stream(stream):
            loss = update(optimizer, loss_of(model))
        stream.synchronize()
        yield loss


def captured_in_a_graph():
    model, stream = Net(), torch.cuda.Stream()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            update(optimizer, loss_of(model))
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss = update(optimizer, loss_of(model))
    while True:
        graph.replay()
        yield loss


torch.set_default_device("cuda")
if sys.argv[1].endswith(".py"):
    runpy.run_path(os.path.join(os.path.dirname(__file__), sys.argv.pop(1)), run_name="__main__")
else:
    main(globals())
