import re
import tomllib
from datetime import timedelta
from pathlib import Path

import pytest

from menndl import MenndlError
from menndl.genome.space import SearchSpace
from menndl.settings import Settings, resolve_settings
from menndl.support.units import to_seconds


@pytest.fixture
def resolve(tmp_path):
    def resolve_text(text, stored=None, encoding="utf-8", **flags):
        (tmp_path / "settings.toml").write_bytes(text.encode(encoding))
        return resolve_settings(tmp_path / "settings.toml", flags, stored)

    return resolve_text


def test_flags_override_a_file_saved_on_windows(resolve):
    text = "seed = 1\r\nprotocol = 'paper'\r\n[space]\r\nchannels = [32, 8, 8]\r\n"
    settings = resolve(text, encoding="utf-8-sig", seed=2, protocol=None)
    assert (settings.seed, settings.protocol, settings.space.channels) == (2, "paper", (8, 32))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_parameters = 5", r"did you mean space\.max_parameters"),
        ("max_macs = 0", "max_macs: .*greater than 0"),
        ("max_macs = '5M'", "max_macs: .*valid integer"),
        ("[space]\nchanels = [8]", r"did you mean space\.channels"),
        ("[space]\nchannels = 8", r"space\.channels should be a list, such as \[8\]"),
        ("[space]\nchannels = []", r"space\.channels"),
        ("[space]\nkernel = [2]", r"space\.kernel"),
        ("[space]\nlearning_rate = [nan]", r"space\.learning_rate"),
        ("[space]\nmin_convolutions = 20\nmax_convolutions = 12", "above max_convolutions"),
        ("time = '1h'", "--time"),
        ("protocol = 'paper'\nmetric = 'log_loss'", "ranks by accuracy"),
        ("protocol = paper", "not valid TOML.*line 1"),
    ],
)
def test_mistakes_are_named(resolve, text, cause):
    with pytest.raises(MenndlError, match=cause):
        resolve(text)


def test_another_encoding_is_named(resolve):
    with pytest.raises(MenndlError, match="not UTF-8"):
        resolve("seed = 1", encoding="utf-16")


def test_a_resume_keeps_stored_settings_and_refuses_others_by_name(resolve):
    stored = Settings(seed=5, protocol="paper", space=SearchSpace(max_dense=0, kernel=[3]))
    assert resolve("[space]\nkernel = [3]", stored) == stored
    with pytest.raises(MenndlError, match="seed = 5, not 6; max_dense = 0, not 1"):
        resolve("[space]\nmax_dense = 1", stored, seed=6)


def test_the_manual_lists_the_default_space():
    manual = (Path(__file__).parents[1] / "docs" / "commands.md").read_text(encoding="utf-8")
    listed = tomllib.loads(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    assert Settings(**listed, seed=0) == Settings(seed=0)
    assert set(listed["space"]) == set(SearchSpace.model_fields) - {"max_macs", "max_parameters", "max_convolutions"}


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [("90s", 90), ("10m", 600), ("1h30m", 5400), (" 1.5 Hours", 5400), ("45", 45), (2.5, 2.5), ("1-02:00:05", 93605)],
)
def test_durations(duration, seconds):
    assert to_seconds(duration) == seconds == to_seconds(timedelta(seconds=seconds))


@pytest.mark.parametrize("duration", ["", "0", "-5m", "soon", "10:30", "1h30", "nan", float("inf")])
def test_unclear_durations_are_refused(duration):
    with pytest.raises(MenndlError, match="such as 90s"):
        to_seconds(duration)


def test_networks_learn_from_the_validation_split_where_classes_are_small_or_groups_are_few():
    settings = Settings()
    assert settings.refits(200, 10) and not settings.refits(1000, 10)
    assert settings.refits(1000, 10, in_held_out_groups=250) and not settings.refits(1000, 10, in_held_out_groups=100)
    assert not Settings(refit=False).refits(1000, 10, in_held_out_groups=250)
