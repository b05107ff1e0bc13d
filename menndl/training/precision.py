"""Compute in true float32, which any machine reproduces, whatever the calling program has asked of torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def exact_float32() -> Iterator[None]:
    """Keep products and convolutions from being rounded to TF32 or bfloat16, and cuDNN from trying out kernels."""
    backends: Any = torch.backends
    # The older switches, such as `allow_tf32`, raise once a program has used these.
    operations = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    precisions, tunes = [each.fp32_precision for each in operations], backends.cudnn.benchmark
    try:
        backends.cudnn.benchmark = False
        for each in operations:
            each.fp32_precision = "ieee"
        yield
    finally:
        backends.cudnn.benchmark = tunes
        for each, precision in zip(operations, precisions, strict=True):
            each.fp32_precision = precision
