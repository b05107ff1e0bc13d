"""Pretrained networks, with real weights from the hub."""

import json
import os
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path
from random import Random

import h5py
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import TRAINING, command, editing, stored
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from scipy.special import softmax

import menndl
from ensemble.pool import Ensemble
from menndl import MenndlError
from menndl.genome.backbones import BACKBONES
from menndl.genome.fine_tunes import FineTuneFamily
from menndl.genome.genes import Trunk
from menndl.genome.space import Problem, SearchSpace
from menndl.nn.backbone_modules import PointwiseLinear
from menndl.nn.pretrained import feature_network, input_weights
from menndl.store.backbone_file import read_backbone
from menndl.store.hub import load_pretrained
from menndl.store.model_file import read_model
from menndl.supermodel.assembly import Assembler
from menndl.task.inputs import Preprocessing
from menndl.training.frozen import FrozenTrunks
from menndl.training.optimisers import OPTIMISERS

SMALL = "timm/convnext_atto.d2_in1k"
ANOTHER_HASH = "a" * 64
HERE = {"debug": True, "quiet": True, "device": "cpu", "seed": 3}


@pytest.fixture(scope="session")
def few(digits, tmp_path_factory):
    """150 digits of 24×24 pixels, with 40 to test on."""
    arrays = {name: values[: 150 if "train" in name else 40] for name, values in digits.items()}
    arrays |= {name: 15 * arrays[name].repeat(3, 1).repeat(3, 2) for name in ("x_train", "x_test")}
    folder = tmp_path_factory.mktemp("few")
    np.savez(folder / "few.npz", **arrays)
    (folder / "brief.toml").write_text("epochs = 3\nsimple_models = false\n[space]\nmax_macs = 60_000_000\n")
    return folder / "few.npz", {"config": folder / "brief.toml", **HERE}, arrays


@pytest.fixture(scope="session")
def mixed(shared, backbone, few):
    """A run of heads on one frozen trunk, a fine-tuned network or two, and three from scratch."""

    def pretrained_and_not(folder):
        return menndl.fit(few[0], folder, networks=9, pretrained=backbone, **few[1])

    return shared(pretrained_and_not)


def kinds(run):
    found = {"head": [], "fine-tune": [], "scratch": []}
    for name, network in stored(run).items():
        text = network["description"]
        found["head" if "kernel-ridge" in text else "fine-tune" if "fine-tune" in text else "scratch"].append(name)
    return found


@pytest.fixture
def silent_hub(tmp_path):
    """The environment of a node with an empty cache, whose hub takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        changes = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "hub"), "NO_PROXY": "*", "no_proxy": "*"}
        yield server, os.environ | changes


def test_both_kinds_compete_and_every_network_gives_its_stored_logits(mixed, few):
    run, report = mixed
    heads, fine_tunes, from_scratch = map(len, kinds(run).values())
    assert (heads >= 4, fine_tunes >= 1, from_scratch) == (True, True, 3)
    assert report.test_accuracy > 0.85
    for network in stored(run).values():
        logits = menndl.load_model(network["path"], device="cpu").member_logits(few[2]["x_test"][:8])[0]
        np.testing.assert_allclose(logits, network["test"][:8], atol=0.01)
    assert len(list(run.glob("cache/features/*"))) == 1
    assert not menndl.verify(run).damaged


def test_frozen_weights_are_stored_once(mixed, tmp_path):
    run, _ = mixed
    [weights] = (run / "backbones").iterdir()
    for name in kinds(run)["head"]:
        assert stored(run)[name]["path"].stat().st_size < weights.stat().st_size / 4
    with h5py.File(path := stored(run)[kinds(run)["fine-tune"][0]]["path"]) as partly_frozen:
        assert "stem_0.weight" not in partly_frozen["weights"]
        assert len(partly_frozen["weights"]) > 10
    with pytest.raises(MenndlError, match="menndl ensemble RUN --network"):
        menndl.load_model(shutil.copy(path, tmp_path))


def only(run, names, folder):
    copy = shutil.copytree(run, folder / "run")
    for name, network in stored(copy).items():
        if name not in names:
            network["path"].unlink()
    return copy


def test_a_model_needs_nothing_but_itself_and_names_its_weights(mixed, few, tmp_path, silent_hub):
    found, images = kinds(mixed[0]), few[2]["x_test"]
    run = only(mixed[0], [*found["head"][:4], found["scratch"][0]], tmp_path)
    report = menndl.ensemble(run, k=5, out=(model := tmp_path / "model.h5"))
    expected = np.stack([stored(run)[name]["test"] for name in report.members])
    assert model.stat().st_size < 1.5 * next((run / "backbones").iterdir()).stat().st_size
    shutil.rmtree(run)
    np.save(tmp_path / "images.npy", images)
    done = command("predict", model, tmp_path / "images.npy", "--json", env=silent_hub[1])
    labels = [row["label"] for row in json.loads(done.stdout)["predictions"]]
    assert np.mean(labels == few[2]["y_test"]) == report.test_metrics_with_copies["accuracy"]
    np.testing.assert_allclose(menndl.load_model(model).member_logits(images), expected, atol=0.01)
    session = onnxruntime.InferenceSession(menndl.export(model, tmp_path / "model.onnx"))
    [probabilities] = session.run(None, {"images": images[:, None].astype(np.float32)})
    np.testing.assert_allclose(probabilities, menndl.load_model(model).predict_proba(images), atol=1e-3)
    [origin] = json.loads(session.get_modelmeta().custom_metadata_map["pretrained"])
    assert (origin["source"], origin["licence"], len(origin["sha256"])) == (SMALL, "Apache-2.0", 64)
    with pytest.raises(BlockingIOError):
        silent_hub[0].accept()


def test_members_on_one_trunk_merge_at_little_more_than_the_cost_of_one(mixed, few, tmp_path):
    run = only(mixed[0], heads := kinds(mixed[0])["head"][:4], tmp_path)
    report = menndl.supermodel(run, tmp_path / "merged.h5", k=4, quiet=True)
    assert report.macs < 1.05 * menndl.networks(run).macs.max()
    [logits] = menndl.load_model(tmp_path / "merged.h5").member_logits(few[2]["x_test"])
    mean_softmax = np.mean([softmax(stored(run)[name]["test"], 1) for name in heads], 0)
    np.testing.assert_allclose(logits, np.log(mean_softmax), atol=0.01)
    assert report.test_accuracy == report.ensemble.test_accuracy
    # Run on the validation images, which they have learnt, the members would get every one right.
    held_out = np.mean([softmax(stored(run)[name]["validation"], 1) for name in heads], 0).argmax(1)
    assert report.validation_accuracy == np.mean(
        held_out == few[2]["y_train"][stored(run)[heads[0]]["validation_indices"]]
    )
    assert read_model(tmp_path / "merged.h5").pretrained[0].source == SMALL
    with pytest.raises(MenndlError, match="cannot be pruned"):
        menndl.supermodel(run, tmp_path / "small.h5", max_macs=1000, quiet=True)


def test_a_mixed_ensemble_is_compressed_around_its_trunk(mixed, tmp_path, monkeypatch):
    # Which way wins on fifteen validation images varies, so here every member gets a weight and this way wins.
    monkeypatch.setattr(sys.modules[Assembler.__module__], "among", lambda pool, entries: Ensemble.uniform(entries))
    monkeypatch.setattr(
        Assembler, "_best_of", lambda self, options: next(o for o in options if o.judged_logits is not None)
    )
    found = kinds(mixed[0])
    run = only(mixed[0], [found["head"][0], *found["scratch"][:2]], tmp_path)
    trunk, *others = menndl.networks(run).sort_values("id").macs
    budget = int(trunk + sum(others) / 3)
    report = menndl.supermodel(run, tmp_path / "merged.h5", k=3, max_macs=budget, epochs=0, quiet=True)
    assert trunk < report.macs <= budget
    assert report.validation_accuracy is None
    assert report.test_accuracy > 0.8


def test_a_limit_never_buys_a_weak_member_a_place_beside_a_good_one(few, backbone, tmp_path):
    # Shifts defeat the simple model, and not a head.
    rng, arrays = np.random.default_rng(0), dict(few[2])
    for name in ("x_train", "x_test"):
        padded = np.pad(arrays[name], ((0, 0), (0, 24), (0, 24)))
        arrays[name] = np.stack([np.roll(each, rng.integers(24, size=2), (0, 1)) for each in padded])
    np.savez(tmp_path / "shifted.npz", **arrays)
    (config := tmp_path / "brief.toml").write_text("epochs = 1\n[space]\nmax_macs = 60_000_000\n")
    options = HERE | {"config": config, "pretrained": backbone}
    menndl.search(tmp_path / "shifted.npz", run := tmp_path / "run", networks=3, **options)
    # As when a run's best trunk is too costly, its model does not fit, and the cheap simple model does.
    own = menndl.ensemble(run, k=3, out=run / "model.h5")
    one = menndl.supermodel(run, tmp_path / "one.h5", k=1, quiet=True)
    small = menndl.supermodel(run, tmp_path / "small.h5", max_macs=one.macs + 20_000, epochs=0, quiet=True)
    assert "simple-model" not in small.members and small.macs <= one.macs + 20_000
    assert small.test_accuracy >= one.test_accuracy - 0.03
    assert small.ensemble == small.run_model and small.run_model.macs > small.macs
    assert small.run_model.test_accuracy == one.run_model.test_accuracy == own.test_accuracy


def test_a_stopped_search_keeps_its_features_and_gets_lost_weights_back(mixed, few, tmp_path, monkeypatch, caplog):
    extractor = FrozenTrunks._extractor

    def counting(self, readouts):
        extract = extractor(self, readouts)

        def counted(examples, fast=False):
            if len(list(tmp_path.glob("cache/features/*/*.h5"))) == 3:
                raise RuntimeError("the node went down")
            return extract(examples, fast)

        return counted

    monkeypatch.setattr(FrozenTrunks, "_extractor", counting)
    with pytest.raises(RuntimeError, match="went down"):
        menndl.search(few[0], tmp_path, networks=9, pretrained=SMALL, **few[1])
    monkeypatch.undo()
    first, *_ = parts = sorted(tmp_path.glob("cache/features/*/*.h5"))
    times = [each.stat().st_mtime_ns for each in parts[1:]]
    for damaged in (first, *(tmp_path / "backbones").iterdir()):
        damaged.write_bytes(damaged.read_bytes()[:-100] + b"\1" * 100)
    assert menndl.search(few[0], tmp_path, networks=1, **HERE).trained == 1
    assert "is written again" in caplog.text
    assert times == [each.stat().st_mtime_ns for each in parts[1:]] != []
    [(name, resumed)] = stored(tmp_path).items()
    np.testing.assert_array_equal(resumed["test"], stored(mixed[0])[name]["test"])


def test_without_a_connection_the_search_goes_on_from_scratch(few, tmp_path, silent_hub):
    server, environment = silent_hub
    (config := tmp_path / "short.toml").write_text("epochs = 1\n")
    flags = ["--time", "10m", "--networks", 2, "--config", config, "--debug"]
    assert (
        command(
            "search", few[0], "--out", tmp_path / "none", "--pretrained", "none", *flags, env=environment
        ).returncode
        == 0
    )
    with pytest.raises(BlockingIOError):
        server.accept()
    done = command("search", few[0], "--out", tmp_path / "auto", *flags, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("menndl download") == done.stderr.count("Downloading") == 1
    assert len(kinds(tmp_path / "auto")["scratch"]) == 2
    server.accept()[0].close()


@pytest.fixture
def weights_file(backbone):
    return Path(hf_hub_download(SMALL, "model.safetensors", revision=BACKBONES[SMALL].revision))


@pytest.fixture
def cached_as(weights_file, tmp_path, monkeypatch):
    """Puts the small backbone into an empty cache, under a revision, as the hub's client does."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / weights_file.parents[2].name

    def put(revision, xet):
        link = repository / "snapshots" / revision / weights_file.name
        blob = repository / "blobs" / BACKBONES[SMALL].sha256
        # With Xet storage the blob is a link too, to a file that is named by another hash.
        content = tmp_path / "blobs" / ANOTHER_HASH[:2] / ANOTHER_HASH if xet else blob
        for path in (link, blob, content):
            path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(weights_file, content)
        if xet:
            blob.symlink_to(content)
        link.symlink_to(blob)
        return link

    return put


@pytest.mark.parametrize("revision", [BACKBONES[SMALL].revision, "1" * 40], ids=["pinned", "another"])
def test_a_sound_copy_is_found_offline_whatever_its_blob_and_revision_are_called(cached_as, revision):
    cached_as(revision, xet=True)
    assert load_pretrained(SMALL, offline=True).sha256 == BACKBONES[SMALL].sha256


@pytest.mark.parametrize("xet", [False, True])
def test_a_damaged_download_is_fetched_again_or_named(cached_as, xet, monkeypatch):
    with cached_as(BACKBONES[SMALL].revision, xet).open("r+b") as weights:
        weights.seek(5_000_000)
        weights.write(b"\1" * 8)
    with monkeypatch.context() as offline, pytest.raises(MenndlError, match="cache is damaged"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        menndl.download(SMALL)
    assert load_pretrained(SMALL).sha256 == load_pretrained(SMALL, offline=True).sha256 == BACKBONES[SMALL].sha256


def test_a_download_that_is_not_the_pinned_file_is_refused(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setitem(BACKBONES, SMALL, replace(BACKBONES[SMALL], sha256=ANOTHER_HASH))
    with pytest.raises(MenndlError, match="does not match its publisher's checksum"):
        menndl.download(SMALL)


def test_the_hub_has_each_backbones_pinned_revision_and_checksum(backbone):
    for each in BACKBONES.values():
        found = get_hf_file_metadata(hf_hub_url(each.source, "model.safetensors", revision=each.revision))
        assert (found.commit_hash, found.etag) == (each.revision, each.sha256)


def test_a_run_whose_backbone_was_stored_without_a_revision_goes_on(mixed, few, tmp_path):
    run = shutil.copytree(mixed[0], tmp_path / "run")
    [path] = (run / "backbones").iterdir()
    with editing(path) as file:
        described = json.loads(file.attrs["backbone"])
        file.attrs["backbone"] = json.dumps({key: described[key] for key in described.keys() - {"revision", "sha256"}})
    assert read_backbone(path).origin.sha256 == BACKBONES[SMALL].sha256
    assert menndl.search(few[0], run, networks=10, **HERE).trained == 10
    assert not read_backbone(path).backbone.revision


def test_a_folder_of_weights_works_and_a_wrong_one_is_refused(weights_file, few, tmp_path):
    (folder := tmp_path / "my weights").mkdir()
    arguments = {"networks": 1, "pretrained": folder, **few[1]}
    with pytest.raises(MenndlError, match=r"lacks config\.json and model\.safetensors"):
        menndl.fit(few[0], tmp_path / "run", **arguments)
    shutil.copy(weights_file, folder)
    for architecture, message in (("vit_huge", "menndl can build"), ("resnet18", "is not a resnet18")):
        (folder / "config.json").write_text(json.dumps({"architecture": architecture}))
        with pytest.raises(MenndlError, match=message):
            load_pretrained(str(folder))
    (folder / "config.json").write_text('{"architecture": "convnext_atto"}', encoding="utf-8-sig")
    assert menndl.fit(few[0], tmp_path / "run", **arguments).test_accuracy > 0.8
    assert read_model(tmp_path / "run/model.h5").pretrained[0].source == "my weights"
    shutil.rmtree(folder)
    assert len(menndl.retrain(tmp_path / "run", copies=2, debug=True, quiet=True)) == 2
    assert len({each["test"].tobytes() for each in stored(tmp_path / "run").values()}) == 3
    for flags, message in (
        ({"pretrained": "resnet19"}, "no folder"),
        ({"pretrained": SMALL, "protocol": "paper"}, "scratch"),
    ):
        with pytest.raises(MenndlError, match=message):
            menndl.fit(few[0], tmp_path / "other", **flags, **HERE)


def test_any_bit_depth_and_number_of_channels_reach_a_backbone_as_the_same_picture():
    grey, backbone = np.random.default_rng(0).uniform(0, 1, 500), BACKBONES[SMALL]
    grey[:2] = 0, 1
    expected = (grey[:, None] - backbone.mean) / backbone.std
    for channels, white, pixel_type in (
        (1, 255, "uint8"),
        (3, 4095, "uint16"),
        (2, 1e-3, "float32"),
        (13, 1e4, "int16"),
    ):
        pixels = white * grey
        statistics = (pixels.mean(),) * channels, (pixels.std(),) * channels
        weights = input_weights(
            Preprocessing((channels, 8, 8), *statistics, pixel_type, value_range=(0, white)), backbone
        )
        normalised = np.tile((pixels - pixels.mean()) / pixels.std(), (channels, 1)).T
        seen = normalised @ weights["backbone_input.weight"].T + weights["backbone_input.bias"]
        np.testing.assert_allclose(seen, expected, atol=1e-4)


@pytest.mark.parametrize("source", ["timm/efficientnet_b0.ra_in1k", "facebook/dinov2-small"])
def test_other_architectures_have_their_stated_shapes_and_export(backbone, source):
    preprocessing = Preprocessing((1, 30, 50), (0.0,), (1.0,))
    trunk = Trunk(source, BACKBONES[source].architecture, side=56, cut=1, frozen=1, grid=3)
    weights = {**load_pretrained(source).weights, **input_weights(preprocessing, BACKBONES[source])}
    network, [width] = feature_network([trunk], weights, preprocessing.image_shape)
    images = torch.randn(3, 1, 30, 50, generator=torch.Generator().manual_seed(0))
    exported = torch.onnx.export(network, (images[:2],), dynamic_shapes=({0: "batch"},), verbose=False)
    features = network(images).detach()
    assert features.shape == (3, width)
    np.testing.assert_allclose(exported(images)[0], features, atol=2e-3)


@pytest.mark.parametrize("shape", [(6, 7), (6, 3, 5)])
def test_a_pointwise_layer_is_the_same_product_on_tokens_and_on_images(shape, monkeypatch):
    monkeypatch.setattr("menndl.nn.backbone_modules._ON_AMD", True)
    torch.manual_seed(0)
    layer, values = PointwiseLinear(shape, 4).eval(), torch.randn(17, *shape)
    layer.load_state_dict({"weight": torch.randn(4, 6), "bias": torch.zeros(4)})
    torch.testing.assert_close(layer(values), torch.einsum("oc,nc...->no...", layer.weight, values))


def test_every_gene_of_a_fine_tune_evolves_and_each_change_is_named():
    sizes = tuple(
        BACKBONES[source].whole(side) for source in (SMALL, "timm/convnext_tiny.fb_in22k") for side in (64, 128)
    )
    family, rng = FineTuneFamily(Problem((3, 100, 150), 10, SearchSpace()), sizes, 1800), Random(0)
    line, names = [next(family.designs(2e8, 10, timed=True))], set()
    for _ in range(150):
        line.append(family.mutate(line[-1], 1, rng).genome)
        assert family.problem.graph(line[-1]).cost().macs > 0 and not line[-1].is_frozen
        changes = family.changes(*line[-2:])
        assert bool(changes) == (line[-1] != line[-2])
        names |= set(changes)
    for gene in ("source", "side", "cut", "grid", "frozen"):
        assert len({getattr(each.trunk, gene) for each in line}) > 1
    assert names >= {"input size up", "input size down", "learning rate up", "rotation up", f"backbone {SMALL}"}


def test_the_rate_of_a_fine_tune_falls_from_the_classifier_to_the_first_layer():
    parameters = [torch.zeros(1, requires_grad=True) for _ in range(26)]
    optimisers = OPTIMISERS["fine-tune"](parameters, replace(TRAINING, layer_decay=0.1), None)
    rates = [group["lr"] for each in optimisers for group in each.param_groups for _ in group["params"]]
    assert rates == sorted(rates) and len(rates) == 26
    assert (rates[-1], rates[-3], rates[0]) == pytest.approx((3e-3, 3e-4, 3e-4 * 0.1 ** (11 / 12)))


def test_the_shapes_in_volumes_are_told_through_their_slices(backbone, tmp_path):
    rng, y = np.random.default_rng(0), np.arange(60) % 2
    places = np.abs(np.indices((12, 16, 14)).transpose(1, 2, 3, 0) - (6, 8, 7))
    sizes = np.array([places.sum(-1) / 1.6, places.max(-1)])[y]
    x = ((sizes < rng.uniform(3, 5, (60, 1, 1, 1))) + rng.normal(0, 0.1, sizes.shape)).astype("f4")
    np.savez(tmp_path / "a.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    (config := tmp_path / "quick.toml").write_text("epochs = 1\nsimple_models = false\n[space]\nmax_macs = 400_000_000")
    menndl.fit(
        tmp_path / "a.npz", run := tmp_path / "run", networks=9, dims=3, pretrained=backbone, config=config, **HERE
    )
    heads = menndl.networks(run).set_index("id").description
    on_slices, on_filters = (heads[heads.str.startswith(each)].index[0] for each in (backbone, "random-filters"))
    assert menndl.ensemble(run, network=on_slices).test_accuracy >= 0.9
    both = menndl.ensemble(only(run, [on_slices, on_filters], tmp_path / "two"), out=tmp_path / "both.h5")
    model, expected = menndl.load_model(tmp_path / "both.h5"), [stored(run)[name]["test"] for name in both.members]
    np.testing.assert_allclose(model.member_logits(x[40:]), expected, atol=0.01)
    session = onnxruntime.InferenceSession(menndl.export(tmp_path / "both.h5", tmp_path / "both.onnx"))
    np.testing.assert_allclose(session.run(None, {"images": x[40:, None]})[0], model.predict_proba(x[40:]), atol=1e-3)
