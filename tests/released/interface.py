"""Describe what users' programs can depend on, in a form that can be compared between releases."""

import dataclasses
import inspect
import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import h5py
from typer.main import get_command
from typer.testing import CliRunner

import menndl
from menndl.cli.app import app

# `doctor` starts workers, so its keys are held through the fields of `Diagnosis` and by its own tests.
JSON_COMMANDS = (
    "fit data.npz --out run --debug",
    "search data.npz --out run --debug",
    "status run",
    "retrain run --copies 2 --debug",
    "ensemble run",
    "supermodel run -k 2 --tau 0 --out merged.h5",
    "study run",
    "inspect data.npz",
    "predict run data.npz",
    "export run --out model.pt2",
    "report run",
)


def results_of(run):
    """A run's status, its networks and its top two, as plain data."""
    status = menndl.status(run)
    return {
        "status": dataclasses.asdict(status),
        "networks": json.loads(menndl.networks(run).to_json(orient="records")),
        "top": dataclasses.asdict(menndl.ensemble(run, k=min(2, status.trained))),
    }


def describe_interface(fixtures, scratch):
    """One line for each promise. A later release may add lines, and must keep every one."""
    shutil.copytree(fixtures / "fast", scratch / "run")
    shutil.copy(fixtures / "data.npz", scratch)
    with chdir(scratch):
        return sorted({*python_names(), *flags(), *json_keys(), *settings_and_files()})


def python_names():
    for name in menndl.__all__:
        value = getattr(menndl, name)
        yield f"name {name}"
        if dataclasses.is_dataclass(value):
            yield from fields(name, value)
        elif inspect.isfunction(value) or name == "Classifier":
            yield from parameters(name, value)
    for owner, methods in (("Model", "member_logits"), ("Classifier", "fit")):
        for method in ("predict", "predict_proba", methods):
            yield from parameters(f"{owner}.{method}", getattr(getattr(menndl, owner), method))
    yield from (f"attribute Model.{name}" for name in vars(menndl.load_model("run")) if name[0] != "_")
    yield from (f"column networks.{name}" for name in menndl.networks("run"))


def fields(name, kind):
    for field in dataclasses.fields(kind):
        yield f"field {name}.{field.name}"
        for inner in (field.type, *getattr(field.type, "__args__", ())):
            if dataclasses.is_dataclass(inner):
                yield from fields(f"{name}.{field.name}", inner)


def parameters(name, function):
    """Says which are required too, since a new one of those would break every caller."""
    listed = inspect.signature(function).parameters.values()
    yield f"requires {name}({', '.join(each.name for each in listed if each.default is each.empty)})"
    for position, each in enumerate(listed):
        place = "by keyword" if each.kind == each.KEYWORD_ONLY else f"at {position}"
        default = "" if each.default is each.empty or each.name == "python" else f" = {each.default!r}"
        yield f"parameter {name}({each.name}{default}) {place}"
        if "Literal" in str(each.annotation):
            yield from (f"choice {name}({each.name}) {word}" for word in re.findall("'(.+?)'", str(each.annotation)))


def flags():
    root = get_command(app)
    for name, command in {"": root, **root.commands}.items():
        yield f"requires menndl {name} {[each.opts[0] for each in command.params if each.required]}"
        for each in command.params:
            default = "" if each.name == "python" else each.default
            yield from (f"flag menndl {name} {flag} = {default}" for flag in each.opts)


def keys(name, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{name}.{key}"
            yield from keys(f"{name}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from keys(f"{name}[]", inner)


def json_keys():
    for line in JSON_COMMANDS:
        printed = CliRunner().invoke(app, f"{line} --json", catch_exceptions=False).stdout
        yield from keys(f"key {line.split()[0]}", json.loads(printed))


def settings_and_files():
    """What a new run writes, which users read with h5py and copy into their own settings files."""
    Path("brief.toml").write_text("epochs = 0.1")
    menndl.fit("data.npz", "new", networks=1, seed=0, config="brief.toml", debug=True, quiet=True)
    yield from keys("setting ", json.loads(Path("new/settings.json").read_text())["settings"])
    for line in Path("new/journal.jsonl").read_text().splitlines():
        if (event := json.loads(line))["event"] != "heartbeat":
            yield from (f"journal {event['event']}.{key}" for key in event)
    for kind, pattern in (("data", "data.h5"), ("model", "model.h5"), ("network", "networks/*/*.h5")):
        with h5py.File(next(Path("new").glob(pattern))) as file:
            yield from (f"stored {kind} {name}" for name in (*file, *file.attrs))
            yield from keys(f"stored {kind} preprocessing", json.loads(file.attrs["preprocessing"]))
