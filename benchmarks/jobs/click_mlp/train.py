"""Click-through prediction: hashed categorical fields and a residual MLP, with averaged weights."""

from copy import deepcopy

import torch
from torch import nn, optim

CONFIG = {
    "fields": 26,
    "buckets": 8000,
    "dim": 24,
    "width": 384,
    "depth": 8,
    "batch": 128,
    "steps": 800,
    "ema_decay": 0.99,
    "optimizer": {"lr": 3e-4, "weight_decay": 1e-5},
}


class ClickModel(nn.Module):
    def __init__(self, fields, buckets, dim, width, depth, **_):
        super().__init__()
        self.tables = nn.ModuleList([nn.Embedding(buckets, dim) for _ in range(fields)])
        self.stem = nn.Linear(fields * dim, width)
        self.blocks = nn.ModuleList(
            [nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(depth)]
        )
        self.out = nn.Linear(width, 1)

    def forward(self, ids):
        h = self.stem(torch.cat([table(ids[:, i]) for i, table in enumerate(self.tables)], dim=1))
        for block in self.blocks:
            h = h + block(h)
        return self.out(h).squeeze(1)


class ModelEma:
    def __init__(self, model, decay):
        self.module = deepcopy(model).eval().requires_grad_(False)
        self.decay = decay

    @torch.no_grad()
    def update(self, model):
        for avg, cur in zip(self.module.parameters(), model.parameters(), strict=True):
            avg.copy_(self.decay * avg + (1.0 - self.decay) * cur)


def impressions(n):
    ids = (torch.rand(n, CONFIG["fields"]) ** 6 * CONFIG["buckets"]).long()
    odds = (ids[:, :8] == 0).sum(1) - 2.0
    return ids, torch.bernoulli(odds.sigmoid())


def make_optimizer(model, settings):
    return optim.Adam(model.parameters(), **settings)


def run():
    torch.manual_seed(2024)
    net = ClickModel(**CONFIG)
    ema = ModelEma(net, CONFIG["ema_decay"])
    opt = make_optimizer(net, CONFIG["optimizer"])
    bce = nn.BCEWithLogitsLoss()
    val_ids, val_clicks = impressions(1024)

    for step in range(1, CONFIG["steps"] + 1):
        ids, clicks = impressions(CONFIG["batch"])
        loss = bce(net(ids), clicks)
        opt.zero_grad()
        loss.backward()
        opt.step()
        ema.update(net)
        if step % 100 == 0:
            with torch.no_grad():
                val = bce(ema.module(val_ids), val_clicks)
            print(f"step {step}  train {loss.item():.4f}  val (ema) {val.item():.4f}")


if __name__ == "__main__":
    run()
