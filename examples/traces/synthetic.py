"""Two synthetic traces, of problems that were reported in real jobs but of which no trace is public.

Usage: python examples/traces/synthetic.py FOLDER

Each is made to the figures that its job's authors published. Nothing in them was measured on a GPU.
"""

import random
import sys
from pathlib import Path

from flopsan.rules import Simulator

GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64"
CONVOLUTION = "sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc"


def weight_round_trip(requests=3):
    """As in FastVideo: 10.4 GB of VAE goes up and comes back in 5.87 s of an 8.87 s stage."""
    sizes = [size for width in (1, 2, 4, 6) * 40 for size in (width * 20_000_000, width * 1024)]
    job = Simulator()

    def move(direction, gigabytes_a_second):
        with job.call("torch/nn/modules/module.py(1230): to"):
            for size in sizes:
                job.copy(direction, size, gigabytes_a_second)

    for request in range(requests):
        with job.step(request + 1), job.call("pipeline/decoding.py(40): decode"):
            with job.call("pipeline/offload.py(12): load"):
                move("HtoD", 9.0)
            with job.call("nn.Module: Decoder_0"), job.call("pipeline/vae.py(88): forward"):
                for _ in range(200):
                    job.run("aten::conv3d", CONVOLUTION, 15_000, [1, 512, 21, 60, 104], [512, 512, 3, 3, 3])
            with job.call("pipeline/offload.py(20): unload"):
                move("DtoH", 2.208)
    return job


def plan_rebuild(steps=382, new_shapes=59):
    """As in FunASR: cuDNN's attention takes 0.04 ms, but 444 ms on a new shape, and 554 ms backward."""
    chance = random.Random(0)
    fresh, lengths = {0, *chance.sample(range(1, steps), new_shapes - 1)}, []
    job = Simulator()
    for step in range(steps):
        lengths += [100 + len(lengths)] * (step in fresh)
        query = [8, 16, lengths[-1] if step in fresh else chance.choice(lengths), 64]
        with job.step(step + 10), job.call("train.py(30): train_step"):
            with job.call("nn.Module: Decoder_0"), job.call("model/decoder.py(80): forward"):
                with (
                    job.call("model/decoder.py(20): attend"),
                    job.op("aten::scaled_dot_product_attention", query, query, query, sequence=step + 1),
                ):
                    planning = 444_000 if step in fresh else 40
                    job.run("aten::_cudnn_attention_forward", "cudnn_sdpa_fprop", 300, query, host=planning)
                for _ in range(99):
                    job.run("aten::linear", GEMM, 367, [8, 1024, 3584], [3584, 3584], host=885)
            with (
                job.call("torch/autograd/__init__.py(243): backward"),
                job.backward("ScaledDotProductCudnnAttentionBackward0", step + 1),
            ):
                planning = 554_000 if step in fresh else 60
                job.run("aten::_cudnn_attention_backward", "cudnn_sdpa_bprop", 400, query, host=planning)
            job.sync()
    return job


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for case in (weight_round_trip, plan_rebuild):
        print(case().save(Path(sys.argv[1]) / f"synthetic_{case.__name__}.json"))
