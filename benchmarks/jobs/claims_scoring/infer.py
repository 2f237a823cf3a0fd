# Nightly scoring of insurance claims with a transformer over the columns.
import gc

import numpy as np
import torch
import torch.nn as nn

N_COLUMNS = 200
N_CLAIMS = 5000
CHUNK = 10


class ColumnBlock(nn.Module):
    def __init__(self, d, heads):
        super().__init__()
        self.mha = nn.MultiheadAttention(d, heads, dropout=0.1)
        self.ff = nn.Sequential(nn.Linear(d, d * 2), nn.ReLU(), nn.Linear(d * 2, d))
        self.norm1 = nn.LayerNorm(d)
        self.norm2 = nn.LayerNorm(d)

    def forward(self, x):
        attended, _ = self.mha(x, x, x)
        x = self.norm1(x + attended)
        return self.norm2(x + self.ff(x))


class FraudNet(nn.Module):
    def __init__(self, n_columns, d=64, heads=4, depth=3):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(n_columns, 1, d))
        self.bias = nn.Parameter(torch.randn(n_columns, 1, d))
        self.blocks = nn.Sequential(*(ColumnBlock(d, heads) for _ in range(depth)))
        self.head = nn.Linear(d, 1)

    def forward(self, rows):
        tokens = rows.T.contiguous().unsqueeze(-1) * self.weight + self.bias  # columns, rows, d
        return self.head(self.blocks(tokens).mean(0)).squeeze(-1)


def free_memory():
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


torch.manual_seed(5)
claims = np.random.default_rng(5).lognormal(size=(N_CLAIMS, N_COLUMNS)).astype(np.float32)
claims = (claims - claims.mean(0)) / claims.std(0)

model = FraudNet(N_COLUMNS)
model.eval()

scores = []
with torch.no_grad():
    for start in range(0, len(claims), CHUNK):
        rows = torch.from_numpy(claims[start : start + CHUNK])
        probs = torch.sigmoid(model(rows))
        scores.append(probs.numpy())
        del rows, probs
        free_memory()

scores = np.concatenate(scores)
print(f"scored {len(scores)} claims, mean risk {scores.mean():.5f}")
print("to review:", np.argsort(-scores)[:10])
