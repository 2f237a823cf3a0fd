import torch

import parity

parity.record("loss", 0.25, rtol=1e-6, note="a number")
parity.record("weights", torch.arange(600.0).reshape(20, 30) / 7, rtol=1e-5)
parity.record("batch", {"names": ["a", "b"], "done": True})
