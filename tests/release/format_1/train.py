import gc

import torch

model = torch.nn.Linear(8, 8).requires_grad_(False)
gc.freeze()
kept = [[] for _ in range(200_000)]
for step in range(10_000):
    model(torch.ones(2, 8))
    gc.collect()
