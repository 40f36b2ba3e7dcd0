"""What the operator derives for a group with hooks: members' data in status, its rate of writes, labels and faults."""

import pytest
from msgspec.structs import replace

from tenure.controller import metrics
from tenure.controller.groups import hookless, keepers, promotion_cleanup
from tenure.controller.groups.members import MemberPod
from tenure.controller.groups.status import promotion
from tenure.controller.groups.status.followers import is_follower
from tenure.controller.groups.status.promotion import PromotionFacts
from tenure.controller.groups.status.publisher import StatusPublisher
from tenure.controller.groups.workloads import Workloads
from tenure.controller.runtime.reporting import condition_of
from tenure.election.keys import Keys
from tenure.election.promotion.records import (
    EMPTY,
    Activity,
    Blocked,
    HookError,
    MemberReport,
    Position,
    PromotionState,
)
from tenure.election.records import Holder, Hooks, Record, Roster, State, decode, encode
from tenure.resources.status import GroupStatus
from tenure.store.base import Entry
from tests.support.objects import group, whole_pod
from tests.unit.test_groups import led, reported, wanted

POST = {"httpPost": {"port": 8080}}
HOOKS = {"position": POST, "promote": POST, "follow": POST}
APP = group(hooks=HOOKS)
FOLLOWER = {"tenure.dev/role": "follower"}


def pod(name, member_of=APP, labels=(), **details):
    made = whole_pod(name, member_of, **details)
    made["metadata"]["labels"].update(labels)  # the webhook would strip a role
    return MemberPod.of(made)


def follower(offset=1, token=7, **fields):
    fields = {"activity": Activity.FOLLOWING, "position": Position(token, offset)} | fields
    return MemberReport(uid="uid-b", leader="a", leader_token=token, **fields)


def with_report(owner, report, seconds=0, token=7, **state):
    record = Record(state=State.HELD, token=token, lease_ms=2000, holder=Holder(uid="uid-a", name="a", nonce=""))
    facts = PromotionFacts(
        state=PromotionState(token=token, served_token=7, **state),
        record=record,
        reports={"b": report} if report else {},
        now_ms=seconds * 1000,
    )
    return reported(owner, [pod("a"), pod("b")], promotion=facts)


def test_a_busy_group_has_its_status_written_once_a_minute_and_an_idle_one_never():
    for busy, expected in ((True, 9), (False, 0)):
        owner, writes = with_report(led(APP, "a", 7), follower(0)), 0
        for second in range(1, 600):
            new = with_report(owner, follower(second if busy else 0), second)
            owner, writes = new, writes + (new != owner)
        assert writes == expected
    GroupStatus.model_validate(owner["status"])


def test_a_new_phase_epoch_or_failing_hook_is_written_at_once_and_other_words_of_the_same_failure_are_not():
    owner = with_report(led(APP, "a", 7), follower())
    failing = follower(error=HookError(hook="position", message="at 12:00"))
    for news in (follower(activity=Activity.JOINING), follower(position=EMPTY), failing):
        assert with_report(owner, news, 1)["status"]["members"] != owner["status"]["members"]
    owner = with_report(owner, failing, 1)
    assert with_report(owner, follower(error=HookError(hook="position", message="at 12:01")), 2) == owner
    assert promotion.next_refresh_in(owner["status"], 2000) == 58


def test_hooks_that_fail_in_ever_new_words_do_not_rewrite_the_status_of_a_group_with_no_leader():
    def failing(owner, second):
        reports = {"b": follower(error=HookError(hook="position", message=f"at {second}"))}
        facts = PromotionFacts(reports=reports, now_ms=second * 1000)
        return reported(owner, [pod("b")], {"b": f"its position hook failed: at {second}"}, promotion=facts)

    owner = failing(APP, 0)
    assert failing(owner, 59) == owner
    assert "at 60" in condition_of(failing(owner, 60), "LeaderElected")["message"]


def test_a_hooks_endless_output_is_cut_and_keeps_its_cause_and_its_last_words():
    error = HookError(hook="follow", message="timed out: " + "x\n" * 100_000 + "the end")
    shown = with_report(led(APP, "a", 7), follower(error=error))["status"]["members"][1]["hookError"]
    assert shown.startswith("follow: timed out") and shown.endswith("the end") and len(shown) < 420


def test_only_a_pod_that_follows_the_present_leader_is_a_follower():
    owner, b = with_report(led(APP, "a", 7), follower()), pod("b", labels=FOLLOWER)
    assert is_follower(owner, "main", b) and is_follower(with_report(owner, None), "main", b)
    assert is_follower(with_report(owner, follower(token=6), token=6), "main", b), "this replica is behind the other"
    assert not is_follower(led(owner, "a", 8), "main", b)
    assert is_follower(led(owner, "", 7), "main", b), "reads go on while nobody leads"
    assert not is_follower(led(with_report(owner, follower(position=EMPTY)), "", 7), "main", b)
    predecessor = with_report(owner, replace(follower(), uid="an earlier pod"))
    assert not is_follower(predecessor, "main", b) and is_follower(predecessor, "other", b)
    # An operator of 0.1.0 wrote this status, and would put back a label that was taken away.
    assert [is_follower(led(APP, "a", 7), "main", each) for each in (b, pod("b"))] == [True, False]


def test_a_wait_for_data_is_a_metric_and_a_pause_alone_gets_no_advice_to_lose_any():
    def elected(owner):
        return condition_of(owner, "LeaderElected")

    blocked = with_report(APP, None, token=8, blocked=Blocked(reason="c has given no position", best="b"))
    assert "`tenure transfer app --to b --accept-data-loss -n ns`" in elected(blocked)["message"]
    paused = with_report(APP, None, token=8, blocked=Blocked(reason="paused", best="b", loses_nothing=True))
    assert "`tenure transfer app --to b -n ns`" in elected(paused)["message"]

    def sample(name):
        return metrics.REGISTRY.get_sample_value(f"tenure_group_{name}", {"namespace": "ns", "group": "app"})

    publisher = StatusPublisher(None)
    for owner, expected in ((blocked, (1, 0)), (with_report(led(APP, "a", 7), follower()), (0, 1))):
        publisher._set_promotion_metrics(("ns", "app"), owner["status"])
        assert (sample("promotion_blocked"), sample("followers")) == expected
    publisher.withdraw_metrics(("ns", "app"))
    assert sample("promotion_blocked") is None


def test_a_wait_for_pods_that_have_yet_to_get_the_hooks_gives_no_advice_to_lose_their_data():
    record = Record(state=State.HELD, token=8, lease_ms=2000, holder=Holder(uid="uid-a", name="a", nonce=""))
    state = PromotionState(token=8, blocked=Blocked(reason="b has given no position", missing=("b",), best="a"))
    owner = reported(APP, [pod("a"), pod("b", group())], promotion=PromotionFacts(state=state, record=record))
    message = condition_of(owner, "LeaderElected")["message"]
    assert "keep their volumes: b." in message and "--accept-data-loss" not in message


def test_a_pod_lacks_the_hooks_if_it_was_made_without_them_or_without_a_runner_that_they_need():
    pods = [pod("before", group()), pod("http")]
    assert [(m.lacks_hooks, m.priority) for m in wanted(APP, pods).members] == [(True, 0), (False, 100)]
    commands = group(hooks={"container": "db", "promote": {"exec": {"command": ["x"]}}})
    assert [member.lacks_hooks for member in wanted(commands, pods).members] == [True, True]
    owner = reported(commands, pods)
    assert owner["status"]["members"][0]["reason"] == "its pod was made without the group's hooks"
    assert "container is db, and the pod has no such container: use app" in condition_of(owner, "Synced")["message"]


def test_copies_outside_a_stateful_set_names_the_workload():
    owners = [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-1", "uid": "u", "controller": True}]
    objections = list(Workloads(None).objections([pod("a", ownerReferences=owners), pod("b")]))
    assert objections == ["some pods belong to the ReplicaSet web-1", "the pod b belongs to no StatefulSet"]


def test_a_name_stays_while_any_roster_has_it_and_a_word_about_it_lapses_when_it_returns():
    owner = group({"promotion": {"keepers": ["a", "b"], "forgotten": ["b"]}}, hooks=HOOKS, replication={"copies": 2})
    alone, both = wanted(owner, [pod("a")]), wanted(owner, [pod("a"), pod("b")])
    state = PromotionState(token=1, keepers=("a",), copies=1)
    assert keepers.added_to(alone, owner, both, state, ()).hooks.keepers == ("a", "b")
    assert keepers.added_to(alone, owner, alone, state, ()).hooks.keepers == ("a",)
    assert keepers.added_to(alone, owner, None, None, ()).hooks.forgotten == ("b",)
    assert keepers.added_to(both, owner, None, None, ()).hooks.forgotten == ()


class Writes(list):
    async def txn(self, checks, puts=None, deletes=()):
        self.append((checks, puts, deletes))

    async def patch(self, kind, obj, changes):
        self.append(changes)
        merged = obj["metadata"]["annotations"] | changes["metadata"]["annotations"]
        obj["metadata"]["annotations"] = {key: value for key, value in merged.items() if value is not None}


@pytest.mark.parametrize("own", [{}, {"tenure.dev/priority": "7"}, {"tenure.dev/priority": "0"}])
async def test_a_pod_without_the_hooks_gets_its_own_priority_back_when_they_are_removed(own):
    member, kube = pod("a", group(), annotations=own), Writes()
    before = dict(member.reference["metadata"]["annotations"])
    for _ in range(2):
        await hookless.bar(kube, APP, [member])
    assert member.priority == 0 and len(kube) <= 1
    await hookless.bar(kube, group(), [member])
    assert member.reference["metadata"]["annotations"] == before


async def test_a_permission_to_lose_data_is_withdrawn_if_it_is_not_used(monkeypatch):
    keys, store, state = Keys("g/"), Writes(), PromotionState(token=2, accepted_loss="uid-b")
    cleanup, listing = (
        promotion_cleanup.PromotionCleanup(store, keys),
        [Entry(keys.promotion_state, encode(state), "5")],
    )
    for now in (0, 60, 80):  # the margin, the hooks, the drain and two leases make 71 s
        assert not store
        monkeypatch.setattr(promotion_cleanup.clock, "now", lambda now=now: now)
        await cleanup.clean(listing, wanted(APP, []), "1")
    ((checks, puts, _),) = store
    assert (
        checks == {keys.promotion_state: "5"} and not decode(puts[keys.promotion_state], PromotionState).accepted_loss
    )


@pytest.mark.parametrize(("hooks", "deleted"), [(None, 0), (Hooks(), 1)])
async def test_promotions_keys_go_with_the_hooks_but_not_by_a_roster_that_knows_none(hooks, deleted):
    keys, store = Keys("g/"), Writes()
    listing = [Entry(keys.promotion_state, encode(PromotionState(token=2)), "5"), Entry(keys.record("main"), b"", "6")]
    await promotion_cleanup.PromotionCleanup(store, keys).clean(listing, Roster(hooks=hooks), "1")
    assert [deletes for _, _, deletes in store] == [[keys.promotion_state]] * deleted
