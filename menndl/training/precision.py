"""Compute in true float32, which any machine reproduces, whatever the calling program has asked of torch."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# torch's switches are the whole process's, so the first thread to come sets them, and the last to go restores them.
_LOCK, _RESTORING, _USERS = threading.Lock(), ExitStack(), list[None]()


@contextmanager
def exact_float32() -> Iterator[None]:
    """Keep products and convolutions from being rounded to TF32 or bfloat16, and cuDNN from trying out kernels."""
    backends: Any = torch.backends
    # The older switches, such as `allow_tf32`, raise once a program has used these.
    operations = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    wanted = [(backends.cudnn, "benchmark", False), *((each, "fp32_precision", "ieee") for each in operations)]
    with _LOCK:
        for owner, name, value in () if _USERS else wanted:
            _RESTORING.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        _USERS.append(None)
    try:
        yield
    finally:
        with _LOCK:
            _USERS.pop()
            if not _USERS:
                _RESTORING.close()
