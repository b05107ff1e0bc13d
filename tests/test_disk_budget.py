from dataclasses import replace

import h5py
import pytest
from helpers import network_files, stored

import menndl
from menndl.store import disk_budget
from menndl.store.history import load_history
from menndl.store.journal import Dispatched, Reported
from menndl.store.run import Run
from menndl.store.trial import Failure, Start, Trial
from menndl.support.units import to_bytes


def with_weights(run):
    def has_weights(path):
        with h5py.File(path) as file:
            return "weights" in file

    return {path.stem for path in network_files(run) if has_weights(path)}


@pytest.fixture(autouse=True)
def keep_two(monkeypatch):
    monkeypatch.setattr(disk_budget, "_FITTEST_KEPT", 2)


def test_only_as_many_weights_go_as_must_and_the_least_fit_go_first(run, digits_file, quick):
    (run / "model.h5").unlink()
    before, networks = menndl.ensemble(run), stored(run)
    limit = menndl.status(run).network_bytes - 1
    status = menndl.search(digits_file, run, disk=limit, **quick)
    assert with_weights(run) == set(before.members[:-1])
    assert (status.trained, status.weights_dropped) == (6, 1)
    assert status.network_bytes == sum(path.stat().st_size for path in network_files(run)) <= limit
    assert menndl.ensemble(run) == before
    worst = before.member_details[-1]
    assert stored(run)[worst.id]["genome"] == networks[worst.id]["genome"]
    with pytest.raises(menndl.MenndlError, match="dropped to keep within --disk"):
        menndl.load_model(worst.file)
    (run / "journal.jsonl").unlink()
    assert menndl.status(run).weights_dropped == 1


def test_members_and_the_fittest_stay_and_a_model_can_still_be_made(run, digits_file, quick, caplog):
    members = menndl.ensemble(run, k=3, out=run / "model.h5").members
    report = menndl.fit(digits_file, run, networks=9, disk=1, **quick)
    assert with_weights(run) == {*members, *menndl.ensemble(run, k=2).members}
    assert set(menndl.load_model(run).members) == set(report.members) <= with_weights(run)
    assert "exceed --disk" in caplog.text


def test_a_parent_keeps_its_weights_until_its_child_has_reported(run):
    (run / "model.h5").unlink()
    history, worst = load_history(Run(run)), menndl.ensemble(run).members[-1]
    child = replace(history.candidates[worst], id="child", start=Start(worst, {}, 1))
    budget = disk_budget.DiskBudget(Run(run), 1, history)
    assert len([*budget.observe(Dispatched(0, child)), *budget.make_room(0)]) == 3
    assert worst in with_weights(run)
    assert [each.id for each in budget.observe(Reported(0, Trial("child", "", "", 0, Failure(""))))] == [worst]


@pytest.mark.parametrize(("typed", "count"), [("50GB", 50e9), ("50G", 50e9), (" 1.5 tib", 1.5 * 2**40), (512, 512)])
def test_sizes_as_they_are_typed(typed, count):
    assert to_bytes(typed) == count


@pytest.mark.parametrize("typed", ["", "0", "-1GB", "1,5GB", "5 apples", "50%"])
def test_what_is_no_size_is_refused(typed):
    with pytest.raises(menndl.MenndlError, match="Give a size"):
        to_bytes(typed)
