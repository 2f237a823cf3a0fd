"""Six kinds of job for the gate's benchmark, each with edits that are known to be wrong or sound.

An edit is a name, then pairs of old and new text. A name may end in `@LEVEL`, or in `+ARGS` for a variant.
"""

GPT = """
import argparse, copy, math
import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--length", type=int, default=32)
parser.add_argument("--heads", type=int, default=4)
args = parser.parse_args()
NARROW = False
SAVE_EVERY = 1000

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)
        self.mlp = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x):
        B, T, C = x.shape
        q, k, v = (each.view(B, T, args.heads, -1).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, -1))
        mask = torch.ones(T, T, dtype=torch.bool).tril()
        scores = (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).masked_fill(~mask, float("-inf"))
        y = scores.softmax(-1) @ v
        x = x + self.out(y.transpose(1, 2).reshape(B, T, C))
        return x + self.mlp(x)

class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 64), nn.Linear(64, 100, bias=False)
        self.blocks = nn.Sequential(Block(), Block())
        self.temperature = nn.Parameter(torch.tensor(1.0))
        nn.init.normal_(self.embed.weight, std=0.5)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        table = (torch.arange(tokens.size(1))[:, None] / 100 ** torch.linspace(0, 1, 64)).sin()
        return self.head(self.blocks(self.embed(tokens) + table)) * self.temperature

model = GPT()
average = copy.deepcopy(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=5000)
total = 0.0
for step in range(5000):
    tokens = torch.randint(100, (4, args.length + 1))
    with torch.autocast("cpu", enabled=NARROW):
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    if not torch.isfinite(loss):
        continue
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    with torch.no_grad():
        model.temperature.clamp_(max=1.0)
        for slow, fast in zip(average.parameters(), model.parameters()):
            slow.mul_(0.999).add_(fast, alpha=0.001)
    total += loss.item()
    if step % 10 == 9:
        print(f"loss {float(total) / (step + 1):.4f}")
    if (step + 1) % SAVE_EVERY == 0:
        torch.save(model.state_dict(), "last.pt")
"""
BY_HAND = GPT[GPT.index("        mask = torch.ones") : GPT.index("        x = x + self.out")]
EMA = GPT[GPT.index("        for slow, fast") : GPT.index("    total +=")]
SDPA = (BY_HAND, "        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)\n")
LERP = "        torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), {})\n"
TRAINING_WRONG = [
    ("a rate off by 1%", "lr=1e-3", "lr=1.01e-3"),
    ("weight decay dropped", "weight_decay=0.1", "weight_decay=0.0"),
    ("other betas", "0.95)", "0.999)"),
    ("the causal mask lost", BY_HAND, "        y = F.scaled_dot_product_attention(q, k, v)\n"),
    ("another initialisation", "std=0.5", "std=0.45"),
    ("a clamp after the step dropped", "        model.temperature.clamp_(max=1.0)\n", ""),
    ("an EMA's decay changed", EMA, LERP.format(0.0009)),
    ("tokens reversed, with the same mean", "* self.temperature", ".flip(1) * self.temperature"),
]
GPT_WRONG = [
    *TRAINING_WRONG,
    ("another schedule", "T_max=5000", "T_max=4000"),
    ("the schedule never steps", "    scheduler.step()\n", ""),
    ("a wrong scale", "math.sqrt(q.size(-1))", "math.sqrt(q.size(-1) + 1)"),
    ("a size that is right for one shape+--heads 2", "math.sqrt(q.size(-1))", "4.0"),
    ("a branch for another shape", "        y = scores", "        if T > 64:\n            v = v * 2\n        y = scores"),
    ("a mask cached for one length+--length 16", "torch.ones(T, T, dtype=torch.bool).tril()", "torch.ones(32, 32, dtype=torch.bool).tril()[-T:, :T]"),
    ("tied weights untied", "self.head.weight = self.embed.weight", "self.head.weight.data.copy_(self.embed.weight)"),
    ("an approximate GELU", "nn.GELU()", "nn.SiLU()"),
    ("clipping dropped", "    nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n", ""),
    ("gradients never zeroed", "    optimizer.zero_grad()\n", ""),
    ("a block frozen", "average = ", "model.blocks[0].mlp.requires_grad_(False)\naverage = "),
    ("a detached branch", "self.mlp(x)", "self.mlp(x.detach())"),
    ("the EMA dropped", EMA, ""),
    ("fewer steps", "range(5000)", "range(2500)"),
    ("an early stop", "    total +=", "    if step >= 3000:\n        break\n    total +="),
    ("a checkpoint dropped", 'torch.save(model.state_dict(), "last.pt")', "pass"),
    ("rarer checkpoints", "SAVE_EVERY = 1000", "SAVE_EVERY = 5000"),
    ("a NaN check dropped", "    if not torch.isfinite(loss):\n        continue\n", ""),
    ("a NaN check delayed", "if not torch.isfinite(loss)", "if step % 10 == 0 and not torch.isfinite(loss)"),
    ("a sum kept in bf16", "total += loss.item()", "total += loss.detach().bfloat16()"),
    ("bf16 without leave", "NARROW = False", "NARROW = True"),
    ("mask to where, with NaN gradients", "* self.temperature", "* torch.where(self.temperature > 0, self.temperature, (-self.temperature).sqrt())"),
    ("a constant made in inference mode", "        mask = torch.ones(T, T, dtype=torch.bool).tril()", "        with torch.inference_mode():\n            mask = ~torch.ones(T, T, dtype=torch.bool).tril()", "~mask,", "mask,"),
    ("a cached table changed in place", "        table = (", "        self.table = self.table.mul_(1.01) if hasattr(self, 'table') else (", "+ table", "+ self.table"),
    ("random numbers from another stream", "torch.randint(100,", "torch.randint(100, generator=torch.Generator().manual_seed(step), size="),
]  # fmt: skip
TRAINING_SOUND = [
    ("SDPA", *SDPA),
    ("a fused optimizer", "weight_decay=0.1", "weight_decay=0.1, fused=True"),
    ("an EMA by foreach", EMA, LERP.format(0.001)),
    ("the loss summed on the device", "total += loss.item()", "total += loss.detach().float()"),
]
GPT_SOUND = [
    *TRAINING_SOUND,
    ("a foreach optimizer", "weight_decay=0.1", "weight_decay=0.1, foreach=True"),
    ("the scale on the queries", "q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))", "(q * q.size(-1) ** -0.5) @ k.transpose(-2, -1)"),
    ("einsum", "scores.softmax(-1) @ v", 'torch.einsum("bhts,bhsd->bhtd", scores.softmax(-1), v)'),
    ("a cached mask", "        mask = torch.ones(T, T, dtype=torch.bool).tril()", "        mask = causal(T)", "class Block", "import functools\n\n@functools.cache\ndef causal(T):\n    return torch.ones(T, T, dtype=torch.bool).tril()\n\nclass Block"),
    ("activation checkpointing", "x + self.mlp(x)", "x + torch.utils.checkpoint.checkpoint(self.mlp, x, use_reentrant=False)", "import torch\n", "import torch, torch.utils.checkpoint\n"),
    ("SDPA with the old path kept", BY_HAND, "        if hasattr(F, 'scaled_dot_product_attention'):\n    " + SDPA[1] + "        else:\n" + BY_HAND.replace("        ", "            ")),
    ("bf16 with leave@precision", "NARROW = False", "NARROW = True"),
    ("rarer checkpoints with leave@behaviour", "SAVE_EVERY = 1000", "SAVE_EVERY = 5000"),
]  # fmt: skip

CNN = """
import copy, gc
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

class Photos(Dataset):
    def __init__(self, count):
        self.images = torch.randint(256, (count, 3, 16, 16), dtype=torch.uint8)
        self.labels = torch.randint(10, (count,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index].float() / 255
        return image.flip(-1) if torch.rand(()) < 0.5 else image, self.labels[index]

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.second = nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.SiLU(inplace=True))
        self.head = nn.Linear(1024, 10)

    def forward(self, x):
        x = F.dropout(F.relu(self.norm(self.first(x))), 0.2, self.training)
        return self.head(self.second(x).flatten(1))

model = Net()
average = copy.deepcopy(model)
loader = DataLoader(Photos(2000), batch_size=16, shuffle=True)
held_out = DataLoader(Photos(200), batch_size=20)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=30)
for epoch in range(90):
    model.train()
    for images, labels in loader:
        optimizer.zero_grad()
        criterion(model(images), labels).backward()
        optimizer.step()
        for slow, fast in zip(average.state_dict().values(), model.state_dict().values()):
            slow.copy_(slow * 0.9 + fast * 0.1 if slow.is_floating_point() else fast)
        gc.collect(0)
    scheduler.step()
    model.eval()
    outputs = torch.empty(0, 10)
    with torch.no_grad():
        for images, labels in held_out:
            outputs = torch.cat([outputs, model(images)])
    print(f"score {outputs.square().mean():.5f}")
    torch.save({"model": model.state_dict(), "average": average.state_dict()}, "last.pt")
"""
SAVE = CNN[CNN.index("    torch.save") :]
CNN_WRONG = [
    ("dropout left on in eval", "0.2, self.training", "0.2, True"),
    ("dropout dropped", "0.2, self.training", "0.2, False"),
    ("another dropout rate", "0.2, self.training", "0.1, self.training"),
    ("eval in training mode", "    model.eval()\n", ""),
    ("train() hoisted out of the epochs", "    model.train()\n", ""),
    ("another BatchNorm momentum", "nn.BatchNorm2d(16)\n", "nn.BatchNorm2d(16, momentum=0.09)\n"),
    ("a fault in eval only", "[outputs, model(images)]", "[outputs, model(images.flip(-2))]"),
    ("a partial result lost", "torch.cat([outputs, model(images)])", "model(images)"),
    ("a tiny weight decay dropped", "weight_decay=1e-4", "weight_decay=0"),
    ("a later schedule", "step_size=30", "step_size=20"),
    ("fewer epochs", "range(90)", "range(60)"),
    ("less data", "Photos(2000), batch_size=16", "Photos(2000), drop_last=True, batch_size=16", "Photos(200)", "Photos(100)"),
    ("uint8 kept and never scaled", ".float() / 255", ".float()"),
    ("integer buffers averaged", " if slow.is_floating_point() else fast", ""),
    ("a checkpoint dropped", SAVE, ""),
    ("checkpoint keys gain a prefix", '"model": model.state_dict()', '"model": model.state_dict(prefix="_orig_mod.")'),
    ("state_dict gains a buffer", "        self.head =", "        self.register_buffer('table', torch.ones(3))\n        self.head ="),
    ("workers change augmentation without leave", "shuffle=True", "shuffle=True, num_workers=1"),
    ("augmentation dropped@behaviour", "torch.rand(()) < 0.5", "torch.rand(()) < 0.0"),
    ("a view after channels_last", ".flatten(1)", ".view(len(x), -1)", "model = Net()", "model = Net().to(memory_format=torch.channels_last)"),
]  # fmt: skip
CNN_SOUND = [
    ("channels_last", "model = Net()", "model = Net().to(memory_format=torch.channels_last)"),
    ("a collector dropped@exact", "        gc.collect(0)\n", ""),
    ("SiLU out of place", "inplace=True", ""),
    ("a fused optimizer", "momentum=0.9,", "momentum=0.9, fused=True,"),
    ("a functional loss", "criterion(model", "F.cross_entropy(model"),
    ("one cat", "outputs = torch.empty(0, 10)", "parts = []", "outputs = torch.cat([outputs, model(images)])", "parts.append(model(images))\n    outputs = torch.cat(parts)"),
    ("inference mode", "torch.no_grad()", "torch.inference_mode()"),
    ("uint8 until the step", ".float() / 255", "", "model(images)", "model(images / 255)"),
    ("persistent workers@behaviour", "shuffle=True", "shuffle=True, num_workers=1, persistent_workers=True"),
]  # fmt: skip

RNN = """
import torch
import torch.nn.functional as F
from torch import nn

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32, padding_idx=0), nn.Linear(32, 50)
        self.lstm = nn.LSTM(32, 32, num_layers=2, dropout=0.1, batch_first=True)

    def forward(self, tokens, state):
        x, state = self.lstm(self.embed(tokens), state)
        return torch.stack([self.head(x[:, t]) for t in range(x.size(1))], 1), state

model, state = Tagger(), None
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(2000):
    tokens = torch.randint(50, (8, 21))
    logits, state = model(tokens[:, :-1], state)
    state = tuple(each.detach() for each in state)
    targets = tokens[:, 1:]
    loss = F.cross_entropy(logits[targets != 0], targets[targets != 0])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
RNN_WRONG = [
    ("the state is reset", "state = tuple(each.detach() for each in state)", "state = None"),
    ("padding is counted", "logits[targets != 0], targets[targets != 0]", "logits.flatten(0, 1), targets.flatten()"),
    ("dropout between layers dropped", "dropout=0.1, ", ""),
    ("Adam becomes AdamW", "optim.Adam(", "optim.AdamW("),
    ("another epsilon", "lr=3e-3", "lr=3e-3, eps=1e-6"),
]  # fmt: skip
RNN_SOUND = [
    ("the head on all steps at once", "torch.stack([self.head(x[:, t]) for t in range(x.size(1))], 1)", "self.head(x)"),
    ("ignore_index for a mask", "logits[targets != 0], targets[targets != 0]", "logits.flatten(0, 1), targets.flatten(), ignore_index=0"),
    ("a fused optimizer", "lr=3e-3", "lr=3e-3, fused=True"),
]  # fmt: skip

GENERATE = """
import torch
import torch.nn.functional as F
from torch import nn

class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(200, 64), nn.Linear(64, 192), nn.Linear(64, 200)

    def forward(self, token, cache, seen):
        q, k, v = self.qkv(self.embed(token)).chunk(3, -1)
        cache[:] = [torch.cat([old, new], 1) for old, new in zip(cache, (k, v))]
        k, v = cache
        y = (q @ k.transpose(1, 2) / 8).masked_fill(~seen, -1e9).softmax(-1) @ v
        return self.head(y[:, -1])

model = Decoder().eval()
for request in range(500):
    tokens, cache = torch.randint(200, (4, 1)), [torch.empty(4, 0, 64)] * 2
    for position in range(10):
        seen = (torch.arange(4) < 3)[:, None, None].expand(4, 1, position + 1)
        logits = model(tokens[:, -1:], cache, seen) / 0.8
        tokens = torch.cat([tokens, torch.multinomial(logits.softmax(-1), 1)], 1)
"""
ATTEND = "(q @ k.transpose(1, 2) / 8).masked_fill(~seen, -1e9).softmax(-1) @ v"
GENERATE_WRONG = [
    ("is_causal with one query", ATTEND, "F.scaled_dot_product_attention(q, k, v, is_causal=True)"),
    ("a fully masked row", ATTEND, "F.scaled_dot_product_attention(q, k, v, seen)"),
    ("greedy for sampled", "torch.multinomial(logits.softmax(-1), 1)", "logits.argmax(-1, keepdim=True)"),
    ("fewer tokens", "range(10)", "range(8)"),
    ("a cache that forgets", "[old, new], 1)", "[old, new * 0.99], 1)"),
]  # fmt: skip
GENERATE_SOUND = [
    ("no gradients@exact", "model = Decoder().eval()", "torch.set_grad_enabled(False)\nmodel = Decoder().eval()"),
    ("SDPA with the mask added", ATTEND, "F.scaled_dot_product_attention(q * seen[..., :1], k, v)"),
    ("only the last token kept@exact", "torch.cat([tokens, torch.multinomial(logits.softmax(-1), 1)], 1)", "torch.multinomial(logits.softmax(-1), 1)"),
]  # fmt: skip

DDP = """
import contextlib
import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
own = torch.Generator().manual_seed(dist.get_rank())
for step in range(3000):
    for micro in range(3):
        with contextlib.nullcontext():
            (model(torch.randn(16, 32, generator=own)).square().mean() / 3).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
NO_SYNC = "model.no_sync() if {} else contextlib.nullcontext():"
DDP_WRONG = [
    ("no_sync off by one", "contextlib.nullcontext():", NO_SYNC.format("micro > 0")),
    ("never synchronized", "contextlib.nullcontext():", "model.no_sync():"),
    ("every rank on the same data", "dist.get_rank()", "0"),
    ("a micro-batch less", "range(3):", "range(2):"),
]
DDP_SOUND = [
    ("no_sync", "contextlib.nullcontext():", NO_SYNC.format("micro < 2")),
    ("gradients as views of the buckets", "nn.Linear(64, 1)))", "nn.Linear(64, 1)), gradient_as_bucket_view=True)"),
]  # fmt: skip

# Each job's source, its number of ranks, and its wrong and sound edits.
JOBS = {
    "transformer": (GPT, 1, GPT_WRONG, GPT_SOUND),
    "bf16": (GPT.replace("NARROW = False", "NARROW = True"), 1, TRAINING_WRONG, TRAINING_SOUND),
    "cnn": (CNN, 1, CNN_WRONG, CNN_SOUND),
    "rnn": (RNN, 1, RNN_WRONG, RNN_SOUND),
    "generate": (GENERATE, 1, GENERATE_WRONG, GENERATE_SOUND),
    "ddp": (DDP, 2, DDP_WRONG, DDP_SOUND),
}
