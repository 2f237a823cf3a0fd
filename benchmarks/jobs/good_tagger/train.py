"""Train a transformer to tag each token of a sentence."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, TAGS, LENGTH = 1000, 17, 64
WIDTH, HEADS, DEPTH = 192, 4, 2
BATCH, STEPS, LOG_EVERY = 8, 600, 50


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCAB, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(*(Layer() for _ in range(DEPTH)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TAGS))

    def forward(self, tokens):
        return self.head(self.layers(self.words(tokens) + self.positions))


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sentences = torch.randint(VOCAB, (STEPS, BATCH, LENGTH), device=device)
    tags = (sentences + torch.randint_like(sentences, 2)) % TAGS
    model = Tagger().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    total = torch.zeros((), device=device)
    for step in range(STEPS):
        loss = F.cross_entropy(model(sentences[step]).flatten(0, 1), tags[step].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
        if (step + 1) % LOG_EVERY == 0:
            print(f"step {step + 1}: loss {total.item() / LOG_EVERY:.4f}")
            total.zero_()


if __name__ == "__main__":
    main()
