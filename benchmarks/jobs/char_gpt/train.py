"""Train a character-level GPT on a made-up language."""

import torch
from model import GPT, GPTConfig
from torch.nn import functional as F

batch_size = 2
max_iters = 600
learning_rate = 1e-3
device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(1234)
cfg = GPTConfig()
words = torch.randint(cfg.vocab_size, (200, 5))
text = words[torch.randint(len(words), (40_000,))].flatten()


def get_batch():
    starts = torch.randint(len(text) - cfg.block_size - 1, (batch_size,))
    chunk = text[starts[:, None] + torch.arange(cfg.block_size + 1)].to(device)
    return chunk[:, :-1], chunk[:, 1:]


model = GPT(cfg).to(device)
groups = [
    {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.95))

for it in range(max_iters):
    x, y = get_batch()
    loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if it % 50 == 0 or it == max_iters - 1:
        print(f"iter {it}: loss {loss.item():.4f}")
