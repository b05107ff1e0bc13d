"""The rivals for every task and shape.  usage: any_task.py RIVAL DATA.npz TASK DIMS SECONDS SEED

`single` is one residual network that gets all the time. `probe` is ridge or logistic regression on frozen DINOv2-small
features, and `minirocket` is aeon's. Each prints its test RMSE, mean AUC or accuracy.
"""

import sys
import time

import numpy as np
from sklearn import linear_model, metrics
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

rival, path, task = sys.argv[1:4]
dims, seconds, seed = map(int, sys.argv[4:])
data = dict(np.load(path))
if task == "classification":
    names, data["y_train"] = np.unique(data["y_train"], return_inverse=True)
    data["y_test"] = np.searchsorted(names, data["y_test"])
y = data["y_train"]
x, test_x = (data[name].astype("f4") for name in ("x_train", "x_test"))
x, test_x = (each[:, None] if each.ndim == dims + 1 else np.moveaxis(each, -1, 1) for each in (x, test_x))


def minirocket() -> np.ndarray:
    from aeon.classification.convolution_based import MiniRocketClassifier

    return MiniRocketClassifier(random_state=seed).fit(x, y).predict(test_x)


def probe() -> np.ndarray:
    import torch
    from common import BF16
    from transformers import AutoModel

    backbone, mean, std = AutoModel.from_pretrained("facebook/dinov2-small").eval(), x.mean(), x.std()
    size = [14 * round(16 * side / max(x.shape[2:])) for side in x.shape[2:]]

    @torch.no_grad()
    @torch.autocast("cpu", torch.bfloat16, enabled=BF16)
    def features(images: torch.Tensor) -> torch.Tensor:
        pixels = torch.nn.functional.interpolate(images, size, mode="bicubic", antialias=True).expand(-1, 3, -1, -1)
        tokens = backbone(pixel_values=pixels).last_hidden_state.float()
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

    train, test = (
        torch.cat(list(map(features, torch.tensor((each - mean) / std).split(32)))).numpy() for each in (x, test_x)
    )
    if task == "regression":
        return make_pipeline(StandardScaler(), linear_model.RidgeCV(np.logspace(-1, 5, 19))).fit(train, y).predict(test)
    head = OneVsRestClassifier(
        linear_model.LogisticRegressionCV(Cs=np.logspace(-3, 0, 4), cv=3, scoring="roc_auc", max_iter=500)
    )
    return make_pipeline(StandardScaler(), head).fit(train, y).predict_proba(test)


def single() -> np.ndarray:
    import torch
    from common import BF16, Residual
    from torch import nn
    from torch.nn import functional

    torch.manual_seed(seed)
    convolution, norm, pool = (getattr(nn, f"{name}{dims}d") for name in ("Conv", "BatchNorm", "MaxPool"))
    kernel, width, side = (7, 32, x.shape[2]) if dims == 1 else (3, 48 // dims, max(x.shape[2:]))
    layout = {2: torch.channels_last, 3: torch.channels_last_3d}.get(dims, torch.contiguous_format)

    def layer(inputs: int, outputs: int, *pooling: nn.Module, stride: int = 1) -> nn.Module:
        return nn.Sequential(
            convolution(inputs, outputs, kernel, stride, kernel // 2, bias=False), *pooling, norm(outputs), nn.ReLU()
        )

    # Strided layers bring a large input down to a size that the time allows.
    halvings = max(0, round(np.log2(side / {1: 256, 2: 32, 3: 14}[dims])))
    layers = [
        layer(width if step else x.shape[1], width, stride=1 + (step < halvings)) for step in range(max(1, halvings))
    ]
    for wider in (2 * width, 4 * width):
        layers += [
            layer(wider // 2, wider, pool(2, ceil_mode=True)),
            Residual(layer(wider, wider), layer(wider, wider)),
        ]
    centre, scale = (y.mean(), y.std()) if task == "regression" else (0, 1)
    targets = torch.tensor(y if task == "classification" else ((y - centre) / scale).reshape(len(y), -1).astype("f4"))
    outputs = int(y.max()) + 1 if task == "classification" else targets.shape[1]
    readout = getattr(nn, f"Adaptive{'Max' if task == 'multilabel' else 'Avg'}Pool{dims}d")(1)
    model = nn.Sequential(*layers, readout, nn.Flatten(), nn.Linear(4 * width, outputs)).to(memory_format=layout)
    loss = {
        "classification": nn.CrossEntropyLoss(label_smoothing=0.1),
        "regression": nn.MSELoss(),
        "multilabel": nn.BCEWithLogitsLoss(),
    }[task]
    train, test = (torch.tensor((each - x.mean()) / x.std()) for each in (x, test_x))
    optimiser, began = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True), time.time()
    while (progress := (time.time() - began) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = 3e-3 * max(1e-3, min(progress / 0.15, (1 - progress) / 0.85))
        rows, reaches = torch.randperm(len(train))[:32], [round(0.06 * each) for each in train.shape[2:]]
        batch = functional.pad(train[rows], [reach for reach in reversed(reaches) for _ in range(2)], "replicate")
        for axis, reach in enumerate(reaches, start=2):
            batch = batch.narrow(axis, int(torch.randint(2 * reach + 1, ())), train.shape[axis])
            # Cells and solids have no up or down. Digits and signals do.
            batch = batch.flip(axis) if dims > 1 and task != "multilabel" and torch.rand(()) < 0.5 else batch
        with torch.autocast("cpu", torch.bfloat16, enabled=BF16):
            logits = model(batch.contiguous(memory_format=layout))
        optimiser.zero_grad()
        loss(logits.float(), targets[rows]).backward()
        optimiser.step()
    with torch.no_grad():
        logits = torch.cat([model.eval()(batch) for batch in test.split(64)]).numpy()
    return logits.argmax(1) if task == "classification" else logits * scale + centre


measure = {
    "classification": metrics.accuracy_score,
    "regression": metrics.root_mean_squared_error,
    "multilabel": metrics.roc_auc_score,
}[task]
print(f"test {measure(data['y_test'], {'single': single, 'probe': probe, 'minirocket': minirocket}[rival]()):.5f}")
