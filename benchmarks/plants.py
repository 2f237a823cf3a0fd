"""Problems to plant in examples/classifier/train.py. `# planted` marks the line that a finding must hold."""

from dataclasses import dataclass
from pathlib import Path

ORIGINAL = (Path(__file__).parents[1] / "examples" / "classifier" / "train.py").read_text()

AFTER_STEP = "            optimizer.step()\n"
BEFORE_LOOP = "    for epoch in range(args.epochs):\n"
EMBEDDED = "        x = self.embedding(tokens)\n"
SAMPLE = "        tokens = self.tokens[index]\n"
IMPORTS = (
    "import argparse\n",
    "import argparse\nimport copy\nimport gc\nimport json\nimport math\nimport time\n",
)


@dataclass(frozen=True)
class Plant:
    name: str
    rule: str
    bad: tuple[tuple[str, str], ...]  # replacements in the original
    good: tuple[tuple[str, str], ...] = ()  # the same job, written well
    args: str = ""

    @property
    def line(self):
        return next(n for n, text in enumerate(source(self.bad).split("\n"), 1) if "# planted" in text)


def source(replacements):
    text = ORIGINAL
    for old, new in (IMPORTS, *replacements):
        if text.count(old) != 1:
            raise ValueError(f"the example no longer has exactly one {old!r}")
        text = text.replace(old, new)
    return text


def after(anchor, *lines):
    indent = anchor[: len(anchor) - len(anchor.lstrip())]
    return anchor, anchor + "".join(f"{indent}{line}\n" for line in lines)


def before(anchor, *lines):
    return anchor, after(anchor, *lines)[1].removeprefix(anchor) + anchor


TABLE = (
    "angles = torch.arange(4096.0, device=device)[:, None] * torch.logspace(0, -4, 1024, device=device)",
    "table = torch.cat([angles.sin(), angles.cos()], dim=1)",
)
AVERAGE = before(BEFORE_LOOP, "average = copy.deepcopy(model).requires_grad_(False)")
DEEP = "--layers 48 --width 16 --length 8 --batch-size 2"
# Stands in for a back end that builds a plan for each shape, as cuDNN does on a GPU.
PLANNER = """
PLANS = set()


@torch.library.custom_op("planted::planned", mutates_args=())
def planned(tokens: torch.Tensor) -> torch.Tensor:
    if tokens.shape not in PLANS:
        PLANS.add(tokens.shape)
        time.sleep({seconds})
    return tokens.clone()


@planned.register_fake
def _(tokens):
    return torch.empty_like(tokens)


def main():
"""
SHAPES = before(
    "            logits = model(tokens.to(device, non_blocking=True))\n",
    "tokens = tokens[:, step // 9 % 60 :]",
)

PLANTS = (
    Plant("gc each step", "collector-in-loop", (after(AFTER_STEP, "gc.collect()  # planted"),)),
    Plant(
        "gc each 25th step",
        "collector-in-loop",
        (after(AFTER_STEP, "if step % 25 == 24:", "    gc.collect()  # planted"),),
        args="--batch-size 2 --length 96",
    ),
    Plant(
        "anomaly detection",
        "debug-mode",
        (before(BEFORE_LOOP, "torch.autograd.set_detect_anomaly(True)  # planted"),),
        args="--layers 4 --length 64",
    ),
    Plant(
        "slow samples",
        "input-bound",
        (after(SAMPLE, "sum(math.sqrt(number) for number in range(60_000))  # planted"),),
    ),
    Plant(
        "slow shard every 4th step",
        "input-bound",
        (
            after(
                SAMPLE,
                "self.reads = getattr(self, 'reads', 0) + 1",
                "if self.reads % (4 * args.batch_size) == 0:",
                "    time.sleep(0.1)  # planted",
            ),
        ),
    ),
    Plant(
        "growing by cat",
        "cat-in-loop",
        (
            after(
                AFTER_STEP,
                "rows = torch.empty(0, 2048, device=device)",
                "for row in torch.ones(400, 1, 2048, device=device):",
                "    rows = torch.cat([rows, row])  # planted",
            ),
        ),
        (after(AFTER_STEP, "rows = torch.cat(list(torch.ones(400, 1, 2048, device=device)))"),),
    ),
    Plant(
        "attention by hand",
        "manual-attention",
        (
            (
                "        y = F.scaled_dot_product_attention(q, k, v)\n",
                "        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))  # planted\n"
                "        y = torch.softmax(scores, dim=-1) @ v\n",
            ),
        ),
        args="--length 512 --batch-size 4",
    ),
    Plant(
        "masked attention, wide heads",
        "manual-attention",
        (
            ("heads=8", "heads=2"),
            (
                "        y = F.scaled_dot_product_attention(q, k, v)\n",
                "        scores = torch.einsum('bhid,bhjd->bhij', q, k) / 8  # planted\n"
                "        hidden = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1)\n"
                "        y = scores.masked_fill(hidden, -math.inf).softmax(-1) @ v\n",
            ),
        ),
        (("heads=8", "heads=2"), ("(q, k, v)", "(q, k, v, is_causal=True)")),
        args="--length 512",
    ),
    Plant(
        "unfused, large weights",
        "unfused-optimizer",
        ((", fused=True)", ")  # planted"),),
        args="--vocabulary 100000 --batch-size 2",
    ),
    Plant("unfused, many weights", "unfused-optimizer", ((", fused=True)", ")  # planted"),), args=DEEP),
    Plant(
        "average by tensor",
        "per-parameter-loop",
        (
            AVERAGE,
            after(
                AFTER_STEP,
                "for slow, fast in zip(average.parameters(), model.parameters()):",
                "    slow.data.copy_(0.99 * slow.data + 0.01 * fast.data)  # planted",
            ),
        ),
        (
            AVERAGE,
            before(BEFORE_LOOP, "pairs = list(average.parameters()), [p.data for p in model.parameters()]"),
            after(AFTER_STEP, "torch._foreach_lerp_(*pairs, 0.01)"),
        ),
        args=DEEP,
    ),
    Plant(
        "position table each call",
        "recomputed-constant",
        (
            after(
                EMBEDDED,
                "device = x.device",
                TABLE[0],
                TABLE[1] + "  # planted",
                "x = x + table[: x.size(1), : x.size(2)]",
            ),
        ),
        (
            before(BEFORE_LOOP, *TABLE, "model.table = table"),
            after(EMBEDDED, "x = x + self.table[: x.size(1), : x.size(2)]"),
        ),
    ),
    Plant(
        "deepcopy each step",
        "host-overhead",
        (after(AFTER_STEP, "best = copy.deepcopy(model)  # planted"),),
        args="--layers 12 --width 32 --length 32",
    ),
    Plant(
        "Python each step",
        "host-overhead",
        (after(AFTER_STEP, "json.dumps([{'id': n, 'text': str(n)} for n in range(30_000)])  # planted"),),
    ),
    Plant(
        "a plan for each shape",
        "plan-rebuild",
        (
            ("\ndef main():\n", PLANNER.format(seconds=0.3)),
            SHAPES,
            before(EMBEDDED, "tokens = planned(tokens)  # planted"),
        ),
        (
            ("\ndef main():\n", PLANNER.format(seconds=0)),
            SHAPES,
            before(EMBEDDED, "tokens = planned(tokens)"),
        ),
    ),
)
