"""How the master and the scheduler form teams, on simulated workers."""

import pytest
from simulation import CIFAR, CORE, timed
from test_scheduler import World

from menndl.evolution.plan import Planner, TimeLimit
from menndl.evolution.workers import Left
from menndl.settings import Settings
from menndl.store.history import History
from menndl.store.journal import Began, Budget, Dispatched
from menndl.store.trial import FINE_TUNES, HEADS


def hosts_of_teams(monkeypatch):
    teams, apply = [], History.apply

    def noting(self, event):
        teams.extend([event.team] if isinstance(event, Dispatched) else [])
        apply(self, event)

    monkeypatch.setattr(History, "apply", noting)
    return teams


@pytest.mark.parametrize("workers", [4, 8, 64])
def test_many_slow_workers_get_the_networks_of_two_quick_ones(workers):
    two, many = (
        Planner(Settings(), CIFAR, 45_000, count).plan(0, None, TimeLimit(360, CORE.slower(count / 2), 15_000))
        for count in (2, workers)
    )
    assert (two.networks, two.team, many.networks, many.team) == (2, 1, 2, workers // 2)
    assert (many.macs, many.epochs) == pytest.approx((two.macs, two.epochs))


def test_teams_keep_to_a_host_and_leave_no_worker_idle(monkeypatch):
    teams = hosts_of_teams(monkeypatch)
    history = World("cifar", slots=8).search(60, pretrained="none", finals=False)
    assert sorted(teams) == [("host 0",) * 4, ("host 1",) * 4]
    assert history.jobs[0].busy_seconds > 0.85 * 8 * 60


def test_a_long_search_starts_wide_and_ends_with_every_worker_in_a_promotions_team():
    world = World("cifar", slots=48, speed=4)
    history = world.search(400, pretrained="none", strategy="founders")
    trials = [(each, history.trials[each.id]) for each in history.candidates.values()]
    explored = [trial for each, trial in trials if not each.finalist]
    top = [trial for each, trial in trials if each.finalist and each.rung == len(history.plan.rungs) - 1]
    assert len(explored) >= 48 and {each.workers for each in explored} == {1}
    assert 2 <= len(top) <= 8 and sum(each.workers for each in top) == 48
    assert sum(each.worker_seconds for each in top) > 0.6 * 48 * world.now
    assert history.jobs[0].busy_seconds > 0.97 * 48 * world.now


def test_a_job_with_fewer_workers_gives_every_unfinished_training_a_turn():
    whole, history = timed(12, slots=48, finals=False), History()
    history.apply(Began(0, "search", Budget(), 48, "", 0))
    for candidate in whole.candidates.values():
        history.apply(Dispatched(0, candidate))
    trials = timed(10, slots=2, history=history, finals=False).trials
    assert trials.keys() == whole.candidates.keys() and len(trials) >= 6
    assert [each.seconds for each in trials.values()] == pytest.approx([20 / len(trials)] * len(trials), rel=0.2)


def test_the_paper_protocol_and_set_epochs_have_no_teams():
    for chosen in ({"protocol": "paper"}, {"epochs": 3}):
        assert Planner(Settings(**chosen), CIFAR, 45_000, 64).plan(0, None, TimeLimit(600, CORE)).team == 1


def test_fine_tunes_and_frozen_passes_get_the_teams_that_end_them_within_their_rung():
    history = World("cifar", slots=40).search(100)
    largest = {
        arm: max(each.workers for each in history.trials.values() if history.arm_of(each) == arm)
        for arm in (FINE_TUNES, HEADS)
    }
    assert largest[FINE_TUNES] >= 10 and largest[HEADS] > 1
    assert history.jobs[0].seconds <= 100


@pytest.mark.parametrize(("reach", "largest"), [(4, 4), (1, 1)])
def test_workers_that_cannot_reach_one_another_go_on_in_smaller_teams(reach, largest, monkeypatch, caplog):
    class Cut(World):
        def answer(self, slot, request):
            seat = getattr(request, "seat", None)
            return (1, Left("no route")) if seat and seat.size > reach else super().answer(slot, request)

    history = Cut("cifar", slots=16).search(60, pretrained="none", finals=False)
    assert max(each.workers for each in history.trials.values()) == largest and not history.failures()
    assert "GLOO_SOCKET_IFNAME" in caplog.text and ("trains alone" in caplog.text) == (reach == 1)
