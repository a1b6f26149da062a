"""Times a square bf16 GEMM. The data is random, because zeros draw less power and run faster."""

import json
import sys
import time

import torch

GEMM_COUNT = 10

job = json.load(sys.stdin)
a, b = torch.randn(2, job["size"], job["size"], dtype=torch.bfloat16, device=job["device"])


def time_gemm():
    start = time.perf_counter()
    for _ in range(GEMM_COUNT):
        output = a @ b
    output[0, 0].item()  # Synchronizes with the device.
    return (time.perf_counter() - start) / GEMM_COUNT


print(json.dumps({"teraflops": 2 * job["size"] ** 3 / min(time_gemm() for _ in range(5)) / 1e12}))
