"""Small CUDA programs, and what each asks of the bus. They run as they are on a real GPU.

`prepare(case)` runs the set-up and returns a function that runs the code. `warned` is how many of the syncs
`torch.cuda.set_sync_debug_mode` reports: it misses waits for a device or an event, and the driver's own.
Sizes are None where they are torch's own business, and differ between its versions.
"""

import copy
import io
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

SETUP = """
torch.manual_seed(0)
host, pinned = torch.randn(4, 8), torch.randn(4, 8).pin_memory()
x, y, one = torch.randn(4, 8, device="cuda"), torch.randn(4, 8, device="cuda"), torch.ones((), device="cuda")
mask, index = x > 0, torch.tensor([0, 2, 2], device="cuda")
"""
MODEL = "model = nn.Linear(8, 4).cuda()"  # 144 bytes in two tensors
TRAINED = f"{MODEL}; model(x).sum().backward()"


@dataclass(frozen=True)
class Case:
    code: str
    uploads: int = 0
    downloads: int = 0
    syncs: int = 0
    upload_bytes: int | None = 0
    download_bytes: int | None = 0
    setup: str = ""
    unwarned: int = 0

    @property
    def warned(self):
        return self.syncs - self.unwarned


def up(code, size_bytes, count=1, syncs=None, **more):
    return Case(code, count, 0, count if syncs is None else syncs, size_bytes, 0, **more)


def down(code, size_bytes=None, count=1, syncs=None, **more):
    return Case(code, 0, count, count if syncs is None else syncs, 0, size_bytes, **more)


def stepped(optimizer):
    return f"{TRAINED}; optimizer = torch.optim.{optimizer}; optimizer.step()"


CASES = {
    # Uploads
    "cuda": up("host.cuda()", 128),
    "to a name": up("host.to('cuda:0')", 128),
    "to an index": up("host.to(0)", 128),
    "to another tensor": up("host.to(x)", 128),
    "type_as": up("host.type_as(x)", 128),
    "a legacy type": up("host.type(torch.cuda.FloatTensor)", 128),
    "a legacy constructor": up("torch.cuda.LongTensor([1, 2])", 16),
    "pinned but blocking": up("pinned.cuda()", 128),
    "pinned and asynchronous": up("pinned.cuda(non_blocking=True)", 128, syncs=0),
    "pageable and asynchronous": up("host.cuda(non_blocking=True)", 128, syncs=0),
    "a blocking upload casts first": up("host.to('cuda', torch.float16)", 64),
    "an asynchronous upload casts last": up("pinned.to('cuda', torch.half, non_blocking=True)", 128, syncs=0),
    "copy_ from the host": up("x.copy_(host)", 128),
    "a row from the host": up("x[0] = host[0]", 32),
    "tensor of a list": up("torch.tensor([1.0, 2.0], device='cuda')", 8),
    "as_tensor": up("torch.as_tensor(host, device='cuda')", 128),
    "new_tensor": up("x.new_tensor([1, 2, 3])", 12),
    "tensor on the default device": up("with torch.device('cuda'): torch.tensor([1.0])", 4),
    "built on the host": up("torch.arange(10).to('cuda')", 80),
    "a module": up("model.cuda()", 144, 2, setup="model = nn.Linear(8, 4)"),
    "one element set": up("x[0, 0] = 1.0", 4),
    "indexed by a list": up("x[[0, 1]]", 16),
    "indexed by a host tensor": up("x[torch.arange(3)]", 24),
    "a number put at indices": up("x[index] = 0.0", 4),
    "map_location": up(
        "torch.load(file, map_location='cuda')",
        128,
        setup="file = io.BytesIO(); torch.save(host, file); file.seek(0)",
    ),
    # Downloads
    "cpu": down("x.cpu()", 128),
    "cpu then numpy": down("x.cpu().numpy()", 128),
    "numpy by force": down("x.numpy(force=True)", 128),
    "tolist": down("x.tolist()", 128),
    "a blocking download casts last": down("x.to('cpu', torch.float16)", 128),
    "asynchronous download": down("x.to('cpu', non_blocking=True)", 128, syncs=0),
    "copy_ into pinned memory": down("pinned.copy_(x, non_blocking=True)", 128, syncs=0),
    "copy_ into pageable memory waits": down("host.copy_(x, non_blocking=True)", 128, unwarned=1),
    "a module back": down("model.cpu()", 144, 2, setup=MODEL),
    "save": down("torch.save(model.state_dict(), io.BytesIO())", 144, 2, setup=MODEL),
    "a host element set": down("host[0, 0] = one", 4),
    # One number
    "item": down("one.item()", 4),
    "item in inference mode": down("with torch.inference_mode(): x.sum().item()", 4),
    "float": down("float(one)", 4),
    "int": down("int(index[0])", 8),
    "if": down("if one > 0: pass", 1),
    "max of a number and a tensor": down("max(1, one)", 1),
    "format": down("f'{one:.3f}'", 4),
    "a slice's bound": down("x[: index[1]]", 8),
    "a loop of items": down("[each.item() for each in index]", 24, 3),
    "tensor of device numbers": down("torch.tensor([one, one])", 8, 2),
    "equal": down("torch.equal(x, y)", 1),
    "allclose": down("torch.allclose(x, y)", 1),
    "masked_fill with a tensor": down("x.masked_fill(mask, one)", 4),
    "index_fill with a tensor": down("x.index_fill(0, index, one)", 4),
    # Sizes that depend on the data
    "nonzero": down("mask.nonzero()"),
    "where with one argument": down("torch.where(mask)"),
    "a mask": down("x[mask]"),
    "masked_select": down("x.masked_select(mask)"),
    "values put under a mask": down("x[mask] = values", setup="values = y[mask]"),
    "the gradient of a mask": down("loss.backward()", setup="loss = x.requires_grad_()[mask].sum()"),
    "unique": down("index.unique()"),
    "unique_consecutive": down("index.unique_consecutive()"),
    "bincount": down("index.bincount()", count=2),
    "repeat_interleave": down("index.repeat_interleave(index)", count=2),
    "one_hot with no size": down("F.one_hot(index)"),
    # Checks on the host
    "normal with a tensor of deviations": down("torch.normal(x, y.abs())", 1),
    "cholesky": down("torch.linalg.cholesky(eye)", setup="eye = torch.eye(4, device='cuda')"),
    "a GradScaler's step": down(
        "scaler.step(optimizer); scaler.update()",
        4,
        setup=f"{stepped('SGD(model.parameters())')}; scaler = torch.amp.GradScaler(); scaler.scale(one)",
    ),
    # Explicit waits
    "synchronize": Case("torch.cuda.synchronize()", syncs=1, unwarned=1),
    "a stream's synchronize": Case("torch.cuda.current_stream().synchronize()", syncs=1),
    "an event's synchronize": Case(
        "e = torch.cuda.Event(); e.record(); e.synchronize()", syncs=1, unwarned=1
    ),
    # Gradients go back the way that their tensors came
    "the gradient of an upload": Case("host.requires_grad_().cuda().sum().backward()", 1, 1, 2, 128, 128),
    # Nothing crosses
    "arithmetic": Case("(x @ y.T).relu().sum()"),
    "already there": Case("x.cuda().to('cuda').to(y)"),
    "a host tensor's item": Case("host.sum().item(); host[host > 0]"),
    "a host number as an operand": Case("x * torch.tensor(2.0)"),
    "factories": Case("torch.arange(9, device='cuda'); torch.zeros_like(x); x.new_full((2,), 1.0)"),
    "shapes": Case("x.shape, len(x), x.numel(), x.device"),
    "where with three arguments": Case("torch.where(mask, x, 0.0)"),
    "masked_fill with a number": Case("x.masked_fill(mask, 0.0)"),
    "a number put under a mask": Case("x[mask] = 0.0"),
    "a row filled": Case("x[0] = 1.0"),
    "indexed by a device tensor": Case("x[index]"),
    "one_hot with a size": Case("F.one_hot(index, 5)"),
    "repeat_interleave with a size": Case("index.repeat_interleave(index, output_size=4)"),
    "repeat_interleave by a number": Case("x.repeat_interleave(2, 0)"),
    "cholesky_ex": Case("torch.linalg.cholesky_ex(eye)", setup="eye = torch.eye(4, device='cuda')"),
    "cross_entropy": Case("F.cross_entropy(x[:3].requires_grad_(), index).backward()"),
    "clipping": Case("nn.utils.clip_grad_norm_(model.parameters(), 1.0)", setup=TRAINED),
    "AdamW": Case("optimizer.step()", setup=stepped("AdamW(model.parameters())")),
    "fused AdamW": Case("optimizer.step()", setup=stepped("AdamW(model.parameters(), fused=True)")),
    "deepcopy": Case("copy.deepcopy(model)(x)", setup=MODEL),
    "a generator": Case("torch.randn(3, device='cuda', generator=torch.Generator('cuda').manual_seed(1))"),
    "a stream that waits for another": Case("torch.cuda.Stream().wait_stream(torch.cuda.current_stream())"),
}


def prepare(case):
    names = {"torch": torch, "nn": nn, "F": F, "io": io, "copy": copy}
    exec(f"{SETUP}\n{case.setup}", names)
    code = compile(case.code, "<case>", "exec")
    return lambda: exec(code, names)
