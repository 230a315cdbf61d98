"""A claim's life on a direct vendor, one pure decision after another."""

from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import pytest

from gpupool.api import labels
from gpupool.api.claim import EFA, CapacityType, Price, Reason, Scope
from gpupool.api.codec import load
from gpupool.api.node import Node
from gpupool.api.overlay import Overlay
from gpupool.api.pod import Pod
from gpupool.api.template import Effect, Taint
from gpupool.api.vendor import GPUVendor
from gpupool.nodeclaims.lifecycle.decide import decide
from gpupool.nodeclaims.lifecycle.steps import Action, Observed
from gpupool.nodeclaims.resolve import launch_request
from gpupool.pricing.machines import known_hardware
from gpupool.vendors.errors import (
    FailureScope,
    LaunchFailure,
    Misconfigured,
    OutOfStock,
    QuotaExceeded,
    VendorError,
)
from gpupool.vendors.karpenter.manifest import node_claim
from gpupool.vendors.protocol import ClaimRef, Gone, Machine, State
from tests.e2e.kit import manifests
from tests.nodeclaims.claims import NOW, claim


def price(amount):
    return Price(usd_per_hour=Decimal(amount), as_of=NOW.date())


VENDOR = load(
    GPUVendor, manifests.vendor() | {"metadata": {"name": "aws", "finalizers": [labels.CLAIMS_FINALIZER]}}
)
DELETING = replace(VENDOR, metadata=replace(VENDOR.metadata, deletion_timestamp=NOW))
SEEN = Observed(
    vendor=VENDOR,
    manages_nodes=False,
    consistency_window=timedelta(minutes=2),
    zones=("a", "b"),
    hardware=known_hardware("aws", "g5.12xlarge"),
    price=price("5.672"),
    pods=(),
)
RUNNING = Machine(
    ref=ClaimRef(uid="uid-job", instance_id="i-1"), state=State.RUNNING, provider_id="aws:///a/i-1"
)
NODE = Node(
    name="node",
    labels={labels.CLAIM_UID: "uid-job"},
    annotations={labels.REGISTERED: "true"},
    conditions=("Ready",),
    allocatable={"nvidia.com/gpu": 4},
)
DEAD_NODE = replace(NODE, conditions=())
SOLD_OUT = Gone(OutOfStock("sold out").cause)


class Life:
    """Each `sees` is one reconcile, `after` so many seconds, whose status is then stored."""

    def __init__(self, **spec):
        self.claim, self.now = claim(spec=spec), NOW

    def sees(self, machine=None, *, after=0, **observed):
        self.now += timedelta(seconds=after)
        step = decide(self.claim, replace(SEEN, machine=machine, **observed), self.now)
        self.claim, self.status, self.requeue_at = (
            replace(self.claim, status=step.status),
            step.status,
            step.requeue_at,
        )
        return step.action

    def launched(self):
        assert self.sees() == Action.LAUNCH
        return self

    def ready(self):
        self.launched().sees(RUNNING, node=NODE)
        assert self.status.phase == "Ready"
        return self

    def deleted(self):
        self.claim = replace(self.claim, metadata=replace(self.claim.metadata, deletion_timestamp=NOW))
        return self


LOST = LaunchFailure(Reason.MACHINE_LOST, "someone deleted it")


@pytest.mark.parametrize(
    ("gone", "deleted", "billed"),
    [
        pytest.param(Gone(LOST, RUNNING), False, True, id="it was lost"),
        pytest.param(Gone(None, RUNNING), False, True, id="the vendor gives no cause"),
        pytest.param(Gone(None, RUNNING), True, True, id="the claim was deleted meanwhile"),
        pytest.param(Gone(LOST, replace(RUNNING, provider_id=None)), False, False, id="it never launched"),
        pytest.param(Gone(QuotaExceeded("no").cause, RUNNING), False, False, id="it was refused late"),
    ],
)
def test_a_machine_that_came_and_went_unrecorded_is_billed_and_not_bought_again(gone, deleted, billed):
    life = Life().launched().deleted() if deleted else Life().launched()
    assert Action.LAUNCH not in [life.sees(gone, after=180) for _ in range(3)]
    assert (life.status.launched_at, bool(life.status.ended_at)) == (NOW if billed else None, True)


def test_a_machine_that_was_seen_while_it_was_created_is_not_bought_again():
    life = Life().launched()  # The reply is lost, and with it the vendor's handle.
    life.sees(replace(RUNNING, state=State.REQUESTED), after=1)
    assert Action.LAUNCH not in [life.sees(Gone(), after=180) for _ in range(3)]
    assert life.status.failure.reason == Reason.UNKNOWN


def test_a_machine_that_only_its_node_tells_of_is_billed_and_not_bought_again():
    life = Life().launched()
    assert life.sees(Gone(), node=NODE, after=30) == Action.NOTHING  # The look-up may lag behind the Node.
    assert life.status.launched_at is None
    assert Action.LAUNCH not in [life.sees(Gone(), node=DEAD_NODE, after=180) for _ in range(3)]
    assert (life.status.launched_at, life.status.failure.reason) == (NOW, Reason.MACHINE_LOST)


@pytest.mark.parametrize("node", [NODE, DEAD_NODE], ids=["ready", "dead"])
def test_a_node_in_another_zone_says_nothing_of_this_attempt(node):
    life, elsewhere = Life().launched(), replace(node, labels=node.labels | {labels.ZONE: "b"})
    assert life.sees(Gone(), node=elsewhere, after=30) == Action.LAUNCH
    assert (life.status.attempt.zone, life.status.launched_at) == ("a", None)


def test_the_finalizer_comes_first_and_the_attempt_is_written_before_the_launch():
    bare = replace(claim(), metadata=replace(claim().metadata, finalizers=()))
    assert decide(bare, SEEN, NOW).action == Action.ADD_FINALIZER
    status = Life().launched().status
    assert (status.attempt.number, status.attempt.zone, status.price) == (1, "a", price("5.672"))


def test_a_lost_reply_repeats_the_same_attempt_after_a_pause():
    life = Life().launched()
    assert life.sees(Gone()) == Action.NOTHING
    assert life.sees(Gone(), after=1) == Action.LAUNCH
    assert life.sees(replace(RUNNING, kind="nic", state=State.STOPPED), after=2) == Action.LAUNCH
    assert (life.status.attempt.number, life.status.attempt.zone, life.status.attempt.calls) == (1, "a", 3)


def test_nothing_is_launched_when_the_look_up_fails_or_the_vendor_is_going():
    life = Life().launched()
    assert life.sees(vendor_error=VendorError("timeout 1"), after=60) == Action.NOTHING
    said = life.status
    life.sees(vendor_error=VendorError("timeout 2"), after=60)
    assert life.status == said
    assert life.sees(Gone(), vendor=DELETING) == Action.NOTHING
    assert life.status.failure.reason == Reason.MISCONFIGURED


def test_the_next_zone_is_tried_only_once_the_remains_of_the_last_are_gone():
    life, remains = Life().launched(), replace(RUNNING, state=State.STOPPED, cause=SOLD_OUT.cause)
    life.sees(remains)
    assert life.sees(remains) == Action.TERMINATE
    assert life.sees(Gone()) == Action.LAUNCH
    assert (life.status.attempt.number, life.status.attempt.zone) == (2, "b")

    life.sees(SOLD_OUT)
    assert life.status.failure.scope == Scope(
        vendor="aws", instance_type="g5.12xlarge", capacity_type="on-demand"
    )
    life.sees(Gone())
    assert (life.status.ended_at, life.status.launched_at) == (NOW, None)


@pytest.mark.parametrize(
    ("scope", "known", "expected"),
    [
        pytest.param(
            FailureScope.FAMILY | FailureScope.AT_LEAST_AS_LARGE,
            True,
            {"family": "g5", "min_vcpus": 48},
            id="a family",
        ),
        pytest.param(FailureScope.GPU_MODEL, True, {"gpu_model": "A10G"}, id="a GPU model"),
        pytest.param(
            FailureScope.FAMILY, False, {"instance_type": "g5.12xlarge"}, id="an unknown family is one type"
        ),
        pytest.param(FailureScope.VENDOR, True, {}, id="everything"),
    ],
)
def test_a_quota_tries_no_other_zone_and_rests(scope, known, expected):
    life = Life().launched()
    life.sees(Gone(QuotaExceeded("no", scope=scope).cause), hardware=SEEN.hardware if known else None)
    assert life.status.failure.scope == Scope(vendor="aws", **expected)


@pytest.mark.parametrize(
    ("before", "seconds"),
    [
        pytest.param(lambda life: None, 180, id="no answer: the call may be on its way, and the look-up lag"),
        pytest.param(lambda life: life.sees(RUNNING), 120, id="accepted: the look-up may lag"),
        pytest.param(lambda life: life.sees(RUNNING, node=NODE), 0, id="joined: no lag is that long"),
        pytest.param(
            lambda life: (life.sees(Gone(), after=1), life.sees(Gone(Misconfigured("no").cause))),
            180,
            id="a refused repeat says nothing of the first call",
        ),
    ],
)
def test_not_found_ends_a_deleted_claim_only_after_a_while(before, seconds):
    life = Life().launched()
    before(life)
    life.deleted()
    if seconds:
        life.sees(Gone(), after=seconds - 1)
        assert life.status.ended_at is None
    life.sees(Gone(), after=1)
    assert life.status.ended_at == life.now
    assert life.sees() == Action.REMOVE_FINALIZER


@pytest.mark.parametrize(
    ("vendor", "error"), [(None, None), (SEEN.vendor, Misconfigured("denied"))], ids=["missing", "broken"]
)
def test_a_claim_never_ends_while_its_vendor_is(vendor, error):
    life = Life().ready().deleted()
    assert life.sees(after=10**6, vendor=vendor, vendor_error=error) == Action.NOTHING
    assert life.claim.may_have_machine


def test_a_release_drains_until_the_deadline_then_terminates_and_deletes_the_node():
    life = Life(termination_grace_period=timedelta(minutes=5)).ready().deleted()
    assert life.sees(RUNNING, node=NODE) == Action.DRAIN
    assert life.sees(RUNNING, node=NODE, after=299) == Action.DRAIN
    assert life.sees(RUNNING, node=NODE, after=1) == Action.TERMINATE
    assert life.sees(Gone(), node=DEAD_NODE) == Action.DELETE_NODE
    assert life.claim.may_have_machine
    life.sees(Gone())
    assert not life.claim.may_have_machine


def test_a_dead_node_is_not_drained():
    assert Life().ready().deleted().sees(RUNNING, node=DEAD_NODE) == Action.TERMINATE


def test_a_machine_that_arrives_after_the_deletion_is_billed():
    life = Life().launched().deleted()
    assert life.sees(RUNNING, after=30) == Action.TERMINATE
    assert life.status.launched_at == NOW


@pytest.mark.parametrize(
    ("machine", "capacity_type", "reason"),
    [
        (Gone(), CapacityType.ON_DEMAND, Reason.MACHINE_LOST),
        (Gone(), CapacityType.SPOT, Reason.RECLAIMED),
        (replace(RUNNING, state=State.STOPPED), CapacityType.SPOT, Reason.MACHINE_LOST),
        (Gone(LaunchFailure(Reason.RECLAIMED, "taken")), CapacityType.SPOT, Reason.RECLAIMED),
    ],
)
def test_a_lost_machine_fails_the_claim(machine, capacity_type, reason):
    life = Life(capacity_type=capacity_type).ready()
    life.sees(machine, node=DEAD_NODE)
    assert life.status.failure.reason == reason


def test_a_running_node_stays_ready_while_its_vendor_cannot_be_asked():
    life = Life().ready()
    before = life.status
    life.sees(vendor_error=VendorError("down"), node=NODE, after=10**5)
    assert life.status == before


@pytest.mark.parametrize(
    "wrong", [{"region": "eu-west-1"}, {"instance_type": "p5.48xlarge"}, {"capacity_type": CapacityType.SPOT}]
)
def test_a_machine_other_than_the_one_priced_fails_and_shows_its_own_price(wrong):
    life = Life().launched()
    life.sees(replace(RUNNING, **wrong), price=price("55"))
    assert (life.status.failure.reason, life.status.price) == (Reason.MISCONFIGURED, price("55"))


@pytest.mark.parametrize(("in_zone", "kept"), [("2", "2"), ("9", "5.672")], ids=["cheaper", "dearer"])
def test_the_price_of_the_zone_is_taken_if_it_fits_what_was_set_aside(in_zone, kept):
    life = Life().launched()
    life.sees(RUNNING, price=price(in_zone), node=NODE)
    life.sees(RUNNING, price=price("1"), node=NODE)
    assert life.status.price == price(kept)


@pytest.mark.parametrize("now", [price("5.673"), None], ids=["dearer", "unpriced"])
def test_max_price(now):
    life = Life(max_price=Decimal("5.672"))
    life.sees(price=now)
    assert (life.status.failure.reason, life.status.attempt) == (Reason.TOO_EXPENSIVE, None)


def test_a_node_is_registered_and_free_of_startup_taints_before_it_is_ready():
    taint = Taint(key="setup", effect=Effect.NO_SCHEDULE)
    life = Life(startup_taints=(taint,)).launched()
    assert life.sees(RUNNING, node=replace(NODE, annotations={})) == Action.REGISTER_NODE
    life.sees(RUNNING, node=replace(NODE, taints=(taint,)))
    assert life.claim.condition("Ready").reason == "StartupTaints"
    life.sees(RUNNING, node=replace(NODE, unschedulable=True))
    assert life.status.phase == "Ready"


def test_time_spent_waiting_to_be_admitted_is_not_held_against_the_boot():
    life = Life()
    life.sees(vendor=None)
    life.sees(after=7200)
    life.sees(RUNNING, after=60)
    assert (life.status.phase, life.requeue_at) == ("Joining", NOW + timedelta(hours=2, minutes=20))


def test_time_spent_in_a_pause_of_launches_is_not_held_against_the_boot():
    life = Life().launched()
    assert life.sees(Gone(), after=18 * 60) == Action.LAUNCH
    life.sees(RUNNING)
    life.sees(RUNNING, after=5 * 60)
    assert life.status.phase == "Joining"
    life.sees(RUNNING, after=15 * 60)
    assert life.status.failure.reason == Reason.JOIN_TIMEOUT


def test_a_claim_does_not_wait_for_ever_on_a_vendor_that_does_not_answer():
    life = Life()
    life.sees(vendor_error=VendorError("no route"))
    life.sees(vendor_error=VendorError("no route"), after=1200)
    assert (life.status.failure.reason, life.status.failure.scope) == (
        Reason.LAUNCH_TIMEOUT,
        Scope(vendor="aws"),
    )


def test_a_long_wait_for_something_else_is_not_held_against_a_vendor_that_falters():
    life = Life()
    life.sees(vendor=None)
    life.sees(vendor_error=VendorError("no route"), after=7200)
    life.sees(vendor_error=VendorError("no route"), after=1199)
    assert life.sees() == Action.LAUNCH


def test_a_node_that_cannot_be_labelled_is_billed_and_given_up_on():
    life, bare = Life().launched(), replace(NODE, annotations={})
    assert life.sees(RUNNING, node=bare) == Action.REGISTER_NODE
    assert (life.status.launched_at, life.claim.condition("Ready").reason) == (NOW, "NodeNotRegistered")
    life.sees(RUNNING, node=bare, after=1200)
    assert life.status.failure.reason == Reason.JOIN_TIMEOUT


def test_labels_that_the_kubelet_set_do_not_pass_for_karpenter_s_registration():
    life, taint = Life().launched(), Taint(key="karpenter.sh/unregistered", effect=Effect.NO_EXECUTE)
    life.sees(RUNNING, node=replace(NODE, taints=(taint,)), manages_nodes=True)
    assert (life.status.phase, life.claim.condition("Ready").reason) == ("Joining", "NodeNotRegistered")


def test_a_karpenter_node_that_loses_our_label_is_still_well():
    life = Life().ready()
    life.sees(RUNNING, node=replace(NODE, labels={}), manages_nodes=True)
    assert life.status.phase == "Ready"


def test_a_node_that_someone_else_s_finalizer_holds_does_not_keep_a_gone_machine_on_the_bill():
    life = Life().ready().deleted()
    assert life.sees(Gone(), node=replace(DEAD_NODE, deleting=True)) == Action.NOTHING
    assert not life.claim.may_have_machine


def test_a_late_stock_out_does_not_carry_its_zone_s_price_into_the_next():
    life = Life().launched()
    life.sees(RUNNING, price=price("2"))
    life.sees(SOLD_OUT, price=None)
    assert life.sees(Gone(), price=None) == Action.LAUNCH
    assert life.status.price == price("5.672")
    life.sees(RUNNING, price=price("4"))
    assert life.status.price == price("4")


def test_a_machine_that_never_joins_is_billed_at_its_zone_s_price():
    life = Life().launched()
    life.sees(RUNNING, price=price("2"))
    life.sees(RUNNING, price=price("2"), after=1200)
    assert (life.status.failure.reason, life.status.price) == (Reason.JOIN_TIMEOUT, price("2"))


def test_a_launching_claim_says_that_its_vendor_is_missing():
    life = Life().launched()
    life.sees(vendor=None)
    assert life.claim.condition("Ready").reason == "VendorNotFound"


def test_a_machine_is_not_gone_while_its_node_is_ready():
    """As when the controller's credentials now lead to another account."""
    life = Life().ready()
    life.sees(Gone(), node=NODE, after=3600)
    assert life.status.phase == "Ready"
    assert life.deleted().sees(Gone(), node=NODE) == Action.NOTHING
    assert life.claim.may_have_machine
    assert "still Ready" in life.claim.condition("Ready").message


def test_an_error_that_has_passed_is_not_blamed_for_a_slow_launch():
    life, requested = Life().launched(), replace(RUNNING, state=State.REQUESTED)
    life.sees(vendor_error=VendorError("a blip"))
    life.sees(requested)
    life.sees(requested, after=1200)
    assert (
        life.status.failure.message == "no machine arrived within 20m: the cloud has not finished the launch"
    )


GPU_POD = Pod.from_json(manifests.pod("train"))
NO_GPUS = replace(NODE, allocatable={})
PINNED = replace(NO_GPUS, annotations=NODE.annotations | {labels.DO_NOT_DISRUPT: "true"})
EVICTED = [replace(GPU_POD, deleting=True)]


@pytest.mark.parametrize(
    ("observed", "kept_because"),
    [
        pytest.param({"pods": [GPU_POD]}, "pod default/train uses a GPU", id="busy"),
        pytest.param({"pods": None}, "not been read", id="pods unknown"),
        pytest.param({"pool_paused": True}, "paused", id="paused"),
        pytest.param({"node": PINNED}, "do-not-disrupt", id="annotated"),
        pytest.param({"node": DEAD_NODE, "pods": EVICTED, "outage": True}, "together", id="outage"),
        pytest.param({"node": DEAD_NODE, "pods": EVICTED}, None, id="dead, with its pods evicted"),
        pytest.param({"node": PINNED, "manages_nodes": True}, None, id="our own annotation on Karpenter"),
        pytest.param({"outage": True}, None, id="idle in an outage"),
    ],
)
def test_an_unhealthy_node_is_kept_past_its_timeout(observed, kept_because):
    life, observed = Life().ready(), {"node": NO_GPUS} | observed
    life.sees(RUNNING, **observed)
    life.sees(RUNNING, after=1200, **observed)
    assert life.status.phase == ("NotReady" if kept_because else "Failed")
    if kept_because:
        assert kept_because in life.claim.condition("Ready").message
        assert life.requeue_at == life.now + timedelta(minutes=1)


@pytest.mark.parametrize(
    "machine",
    [RUNNING, replace(RUNNING, state=State.STOPPED), replace(RUNNING, region="eu-west-1")],
    ids=["never joins", "stopped", "not the one priced"],
)
def test_a_paused_pool_keeps_a_machine_that_would_otherwise_fail(machine):
    life = Life().launched()
    life.sees(RUNNING)
    life.sees(machine, after=3600, pool_paused=True)
    assert (life.status.failure, "paused" in life.claim.condition("Ready").message) == (None, True)
    life.sees(machine)
    assert life.status.phase == "Failed"


def test_a_machine_that_the_cloud_calls_failed_stays_while_its_node_is_ready():
    life = Life().ready()
    life.sees(replace(RUNNING, state=State.STOPPED), node=NODE, after=3600)
    assert life.status.phase == "Ready"


def restored(life, *finalizers, name="job"):
    metadata = replace(
        life.claim.metadata,
        uid="new",
        annotations={labels.LAUNCHED_AS: f"{name}/uid-job"},
        finalizers=(labels.MACHINE_FINALIZER, *finalizers),
    )
    life.claim = replace(life.claim, metadata=metadata)
    return life


def test_a_restored_claim_keeps_its_ttl_and_protects_a_busy_node_that_is_unhealthy():
    life, machine = restored(Life(ttl=timedelta(hours=5))), replace(RUNNING, created_at=NOW)
    assert life.sees(adoptable=machine, former_node=NO_GPUS, pods=[GPU_POD], after=3600) == Action.NOTHING
    life.sees(machine, node=NO_GPUS, pods=[GPU_POD], after=3600)
    assert (life.status.phase, life.status.launched_at) == ("NotReady", NOW)
    life.sees(machine, node=NO_GPUS, pods=[GPU_POD], after=3 * 3600)
    assert life.status.failure.reason == Reason.EXPIRED


def test_a_restored_claim_that_is_deleted_before_it_has_its_machine_removes_that_machine():
    life = restored(Life()).deleted()
    life.sees(vendor_error=Misconfigured("denied"), after=7200)
    life.sees(adoptable=RUNNING, former_node=NODE)
    assert (life.status.phase, life.status.ended_at) == ("Terminating", None)
    assert life.sees(RUNNING, node=NODE) == Action.DRAIN


def test_a_restored_claim_that_is_deleted_and_has_no_machine_ends():
    life = restored(Life()).deleted()
    life.sees(former_node=NODE)
    assert life.status.ended_at == NOW


def test_a_restored_claim_never_launches_but_a_copy_under_another_name_does():
    life = restored(Life())
    life.sees(vendor_error=Misconfigured("denied"), after=7200)
    life.sees(former_node=NODE)
    assert life.claim.condition("Ready").reason == "MachineNotListed"
    life.sees()
    assert (life.status.failure.reason, life.status.attempt) == (Reason.MACHINE_LOST, None)
    assert restored(Life(), labels.SPEND_FINALIZER).sees() == Action.DELETE_CLAIM
    assert restored(Life(), name="original").sees() == Action.LAUNCH


def test_a_claim_from_a_node_pool_waits_a_minute_for_its_node_claim_before_it_warns():
    life = Life()
    origin = {labels.LAUNCHED_AS: f"job/{labels.ADOPTED_PREFIX}uid"}
    metadata = replace(life.claim.metadata, annotations=origin, creation_timestamp=NOW)
    life.claim = replace(life.claim, metadata=metadata)
    assert life.sees(former_node=NODE, after=59) == Action.NOTHING
    assert life.claim.condition("Ready").reason == "Adopting"
    assert life.sees(former_node=NODE, after=1) == Action.NOTHING
    assert life.claim.condition("Ready").reason == "MachineNotListed"
    assert "If `gpupool adopt` was interrupted, run it again" in life.claim.condition("Ready").message


def test_a_claim_with_efa_is_ready_only_once_the_node_advertises_it():
    life = Life(extra_resources={EFA: 1}).launched()
    life.sees(RUNNING, node=NODE)
    assert (life.status.phase, f"no {EFA}" in life.claim.condition("Ready").message) == ("Joining", True)
    life.sees(RUNNING, node=replace(NODE, allocatable=NODE.allocatable | {EFA: 1}))
    life.sees(RUNNING, node=NODE)
    assert life.status.phase == "Ready"


def test_a_vendor_outside_aws_launches_no_claim_with_efa():
    life = Life(extra_resources={EFA: 1})
    life.sees(vendor=replace(VENDOR, spec=replace(VENDOR.spec, cloud="gcp")))
    assert (life.status.failure.reason, life.status.attempt) == (Reason.MISCONFIGURED, None)


def test_a_claim_waits_for_the_gpu_resource_of_an_overlay_and_does_not_request_it():
    overlay = Overlay(resources={"nvidia.com/gpu": "1", "nvidia.com/mig-1g.5gb": "21"})
    vendor = replace(VENDOR, spec=replace(VENDOR.spec, overlays=(overlay,)))
    life = Life()
    life.sees(vendor=vendor)
    assert (life.status.gpus.resource, life.status.gpus.expected) == ("nvidia.com/mig-1g.5gb", 21)
    body = node_claim(launch_request(life.claim, vendor), vendor.spec.karpenter, (), "cluster", NOW)
    assert "resources" not in body["spec"]
