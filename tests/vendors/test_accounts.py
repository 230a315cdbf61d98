"""Quotas and reservations, read through the real SDKs from the fake clouds."""

import math
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from gpupool.api.claim import CapacityType
from gpupool.api.codec import load
from gpupool.api.discovery import DiscoveredReservation
from gpupool.api.validation import validate
from gpupool.api.vendor import GPUVendor
from gpupool.clouds import aws
from gpupool.clouds.access import CloudAccess
from gpupool.errors import BadInput
from gpupool.vendors.context import VendorContext
from gpupool.vendors.errors import Misconfigured, Refused, VendorError
from gpupool.vendors.factory import build_vendor
from tests.e2e.kit import manifests
from tests.fakes import arm, ec2, gce
from tests.fakes.server import Reply
from tests.vendors.rigs import DIRECT_RIGS

END = datetime(2027, 3, 2, 11, 30, tzinfo=UTC)
G, G_SPOT, P, P_SPOT, P5_SPOT = ec2.QUOTA_NAMES
T4_FAMILY, T4, A10 = "standardNCas_T4_v3Family", "Standard_NC4as_T4_v3", "Standard_NV36ads_A10_v5"
L4 = {"machineType": "g2-standard-4"}
on = lambda *names: pytest.mark.parametrize("rig", names or DIRECT_RIGS, indirect=True)  # noqa: E731


@pytest.fixture
async def rig(request):
    """Each cloud has two reservations and at least two quotas, and sends one item a page."""
    async with DIRECT_RIGS[request.param].start() as rig:
        fake = rig.fake
        fake.page_size = 1
        if rig.CLOUD == "aws":
            fake.quotas = {G: 64, G_SPOT: 8, P: 384, P_SPOT: 0}
            fake.reserve("cr-1", "g6.2xlarge", 3, AvailableInstanceCount=2)
            fake.reserve("cr-2", "p5.48xlarge", 2, ReservationType="capacity-block", EndDate=END)
        elif rig.CLOUD == "azure":
            fake.quotas = {"cores": (90, 100), "standardDSv5Family": (70, 80), T4_FAMILY: (20, 24)}
            fake.quotas |= {"lowPriorityCores": (0, 10), "virtualMachines": (9, 25000)}
            held = [
                {"sku": {"name": T4, "capacity": 3}, "zones": ["2"]},
                {"sku": {"name": A10, "capacity": 1}},
            ]
            fake.reservation_groups = {f"{arm.RESERVATION_GROUP}2": ("westus", held)}
            fake.reservation_groups[arm.RESERVATION_GROUP] = arm.REGION, held
        else:
            fake.set_quota("NVIDIA_L4_GPUS", 5, 8)
            fake.set_quota("GPUS_ALL_REGIONS", 11, 16)
            fake.reserve("open", L4, 3, used=1, deleteAtTime="2027-03-02T03:30:00.123-08:00")
            fake.reserve("abroad", L4, 9, zone="europe-west4-a")
            gpus = [{"acceleratorType": "nvidia-tesla-t4", "acceleratorCount": 2}]
            n1 = {"machineType": "n1-standard-8", "guestAccelerators": gpus}
            fake.reserve("named", n1, 1, specificReservationRequired=True)
        yield rig


async def quotas(vendor):
    return {
        (quota := reading.quota).name: (quota.used, quota.limit, *quota.capacity_types)
        for reading in await vendor.account.quotas()
    }


async def covering(vendor, instance_type, capacity_type="on-demand"):
    found = (reading.quota for reading in await vendor.account.quotas())
    return [quota.name for quota in found if quota.amount_for(instance_type, capacity_type, 1, 1)]


async def read_all(vendor):
    return await vendor.account.quotas(), await vendor.account.reservations()


@on("ec2")
async def test_aws_counts_the_instances_on_all_pages_but_not_those_of_a_block(rig):
    vendor = rig.vendor()
    block = {"capacity_type": CapacityType.RESERVED, "reservation_id": "cr-2", "instance_type": "p5.48xlarge"}
    wishes = [{}, {"instance_type": "g6.2xlarge"}, {"capacity_type": CapacityType.SPOT}, block, {}]
    refs = [(await rig.running(vendor, rig.request(str(n), **wish)))[0] for n, wish in enumerate(wishes)]
    await vendor.terminate(refs[-1])
    assert await quotas(vendor) == {
        "Running On-Demand G and VT instances": (4 + 8, 64, "on-demand"),
        "All G and VT Spot Instance Requests": (4, 8, "spot"),
        "Running On-Demand P instances": (0, 384, "on-demand"),
        "All P Spot Instance Requests": (0, 0, "spot"),
    }
    assert await covering(vendor, "gr6.4xlarge") == ["Running On-Demand G and VT instances"]
    assert await covering(vendor, "p5.48xlarge", "reserved") == []


@on("ec2")
@pytest.mark.parametrize(
    ("fields", "listed", "expected"),
    [
        pytest.param({}, False, {"g6.2xlarge": 2}, id="targeted"),
        pytest.param({"InstanceMatchCriteria": "open"}, False, {}, id="an on-demand launch would fill it"),
        pytest.param(
            {"InstanceMatchCriteria": "open"}, True, {"g6.2xlarge": 2}, id="open, but kept for pools"
        ),
        pytest.param({"OwnerId": "999999999999"}, False, {}, id="another account's"),
        pytest.param({"State": "expired"}, False, {}, id="over"),
    ],
)
async def test_aws_counts_the_unused_machines_of_a_reservation(rig, fields, listed, expected):
    rig.fake.reservations["cr-1"] |= fields
    entries = [{"instanceType": "g6.2xlarge", "zone": rig.ZONES[0], "count": 3}] * listed
    on_demand, spot, *_ = await rig.vendor(spec={"reservations": entries}).account.quotas()
    assert (on_demand.corrections, spot.corrections) == (expected, {})


@on("ec2")
async def test_aws_leaves_out_what_a_quota_does_not_cover_or_a_region_lacks(rig):
    rig.fake.quota_names[P_SPOT] = "All P4, P3 and P2 Spot Instance Requests"
    del rig.fake.quotas[G]
    vendor = rig.vendor()
    assert await covering(vendor, "p4d.24xlarge", "spot") == [rig.fake.quota_names[P_SPOT]]
    assert await covering(vendor, "p5.48xlarge", "spot") == await covering(vendor, "g5.xlarge") == []


@on("ec2")
async def test_aws_reservations_and_blocks(rig):
    block = {"ReservationType": "capacity-block", "EndDate": END}
    rig.fake.reserve(
        "cr-3", "p6e-gb200.36xlarge", 0, State="scheduled", StartDate=END - timedelta(1), **block
    )
    rig.fake.reserve("cr-4", "g5.xlarge", 1, State="cancelled")
    rig.fake.reserve("cr-5", "g5.xlarge", 1, EndDate=END)
    rig.fake.reserve("cr-6", "g5.xlarge", 1, InstancePlatform="Windows")
    rig.fake.reserve("cr-7", "g5.xlarge", 1, Tenancy="dedicated")
    rig.fake.reserve("cr-8", "g5.xlarge", 0, State="payment-pending", StartDate=END)
    listing = await rig.vendor().account.reservations()
    assert [one.id for one in listing.cancelled] == ["cr-4"]
    assert [(one.id, one.count, one.start, one.end, one.reclaim_at) for one in listing.found] == [
        ("cr-1", 3, None, None, None),
        ("cr-2", 2, None, END, END - timedelta(minutes=30)),
        ("cr-3", None, END - timedelta(1), END, END - timedelta(minutes=60)),
        ("cr-5", 1, None, END, None),
        ("cr-8", None, END, None, None),
    ]


@on("ec2")
async def test_aws_reads_the_spot_quota_of_p5_only_where_that_of_p_leaves_it_out(rig):
    rig.fake.quotas[P5_SPOT] = 192
    assert await covering(rig.vendor(), "p5en.48xlarge", "spot") == ["All P Spot Instance Requests"]
    rig.fake.quota_names[P_SPOT] = "All P4, P3 and P2 Spot Instance Requests"
    assert await covering(rig.vendor(), "p5en.48xlarge", "spot") == ["All P5 Spot Instance Requests"]


@on("ec2")
async def test_karpenter_keeps_on_demand_launches_out_of_an_open_reservation(rig):
    rig.fake.reservations["cr-1"]["InstanceMatchCriteria"] = "open"
    on_demand, *_ = await karpenter(rig, discovery={"quota": "Enforce"}).account.quotas()
    assert on_demand.corrections == {"g6.2xlarge": 2}


@on("aks")
async def test_azure_blocks_have_their_dates_and_a_failed_reservation_holds_nothing(rig):
    block, failed = rig.fake.reservation_groups[arm.RESERVATION_GROUP][1]
    block["properties"] = {"scheduleProfile": {"start": "2027-03-01", "end": "2027-03-02"}}
    failed["properties"] = {"provisioningState": "Failed"}
    [found] = (await rig.vendor().account.reservations()).found
    assert (found.start, found.end) == (datetime(2027, 3, 1, tzinfo=UTC), datetime(2027, 3, 3, tzinfo=UTC))


@on("gce")
async def test_gcp_does_not_take_a_block_of_a_reservation_for_a_reservation(rig):
    id = f"projects/{gce.PROJECT}/reservations/named/reservationBlocks/named-block-0001"
    entries = [{"id": id, "instanceType": "a", "zone": "b", "count": 1}]
    listing = await rig.vendor(spec={"reservations": entries}).account.reservations()
    assert [entry.id for entry in listing.out_of_sight] == [id]


@on("azure_vm", "aks")
async def test_azure_quotas_are_the_regional_ones_and_those_of_gpu_families(rig):
    vendor = rig.vendor()
    assert await quotas(vendor) == {
        "cores vCPUs": (90, 100, "on-demand"),
        f"{T4_FAMILY} vCPUs": (20, 24, "on-demand"),
        "lowPriorityCores vCPUs": (0, 10, "spot"),
    }
    assert await covering(vendor, "Standard_NC16as_T4_v3") == ["cores vCPUs", f"{T4_FAMILY} vCPUs"]
    assert await covering(vendor, A10) == ["cores vCPUs"]
    assert await covering(vendor, T4, "spot") == ["lowPriorityCores vCPUs"]
    assert rig.fake.calls.count("list_skus") == len(rig.cloud.types) + 2  # One listing serves all readings.


@on("azure_vm", "aks")
async def test_azure_reservations_are_those_of_the_region(rig):
    shared = arm.RESERVATION_GROUP.replace(arm.SUBSCRIPTION[:8], "00000000")
    entries = [
        {"id": id, "instanceType": T4, "zone": "eastus-2", "count": 1}
        for id in (arm.RESERVATION_GROUP, shared)
    ]
    listing = await rig.vendor(spec={"reservations": entries}).account.reservations()
    assert listing.found == [
        DiscoveredReservation(id=arm.RESERVATION_GROUP, instance_type=T4, zone="eastus-2", count=3),
        DiscoveredReservation(id=arm.RESERVATION_GROUP, instance_type=A10, count=1),
    ]
    assert [entry.id for entry in listing.out_of_sight] == [shared]


@on("gce")
async def test_gcp_spot_uses_the_standard_quota_until_it_has_its_own(rig):
    vendor = rig.vendor()
    rig.fake.set_quota("PREEMPTIBLE_NVIDIA_L4_GPUS", 0, 0)
    rig.fake.set_quota("NVIDIA_T4_GPUS", 0, -1)
    everywhere = {"GPUS_ALL_REGIONS": (11, 16, "on-demand", "spot")}
    assert await quotas(vendor) == {"NVIDIA_L4_GPUS": (5, 8, "on-demand", "spot"), **everywhere}
    rig.fake.set_quota("PREEMPTIBLE_NVIDIA_L4_GPUS", 1, 4)
    own = {"NVIDIA_L4_GPUS": (5, 8, "on-demand"), "PREEMPTIBLE_NVIDIA_L4_GPUS": (1, 4, "spot")}
    assert await quotas(vendor) == own | everywhere
    assert await covering(vendor, "n1-standard-8-t4x2") == ["GPUS_ALL_REGIONS"]
    assert (await vendor.account.quotas())[0].corrections == {"g2-standard-4": -2}


@on("gce")
async def test_gcp_reads_the_newer_gpus_from_cloud_quotas_if_it_may(rig):
    def limit(value, region=gce.REGION, **dimensions):
        details = {"value": str(value)} if value else {}
        return {"dimensions": dimensions, "details": details, "applicableLocations": [region]}

    def machine(name, gpus):
        return {"machineType": name, "guestAccelerators": [{"acceleratorCount": gpus}]}

    def instance(name, gpus, model="STANDARD", status="RUNNING"):
        state = {"zone": gce.ZONES[0], "status": status, "scheduling": {"provisioningModel": model}}
        return machine(f"zones/{gce.ZONES[0]}/machineTypes/{name}", gpus) | state

    vendor = rig.vendor()
    older = await quotas(vendor)
    rig.fake.quota_infos = {
        "GPUS-PER-GPU-FAMILY-per-project-region": [
            limit(99, "europe-west4", gpu_family="NVIDIA_H100"),
            limit(32, gpu_family="NVIDIA_H100"),
            limit(0, gpu_family="NVIDIA_H100"),
            limit(0, gpu_family="NVIDIA_H200"),
            limit(-1, gpu_family="NVIDIA_B200"),
            limit(0),
        ],
        "PREEMPTIBLE-NVIDIA-H200-GPUS-per-project-region": [limit(64)],
        "PREEMPTIBLE-NVIDIA-B200-GPUS-per-project-region": [limit(0)],
        "PREEMPTIBLE-NVIDIA-GB200-GPUS-per-project-region": [limit(72)],
        "PREEMPTIBLE-NVIDIA-GB300-GPUS-per-project-region": [limit(144)],
    }
    rig.fake.reserve("h100", machine("a3-highgpu-8g", 8), 2, used=1, specificReservationRequired=True)
    rig.fake.foreign_instances = [
        instance("a3-highgpu-8g", 8),
        instance("a3-highgpu-8g", 8, status="TERMINATED"),
        instance("a3-megagpu-8g", 8),
        instance("a3-ultragpu-8g", 8, "SPOT"),
        instance("a3-ultragpu-8g", 8, "RESERVATION_BOUND"),
        instance("a4x-highgpu-4g", 4, "SPOT"),
        instance("a4x-maxgpu-4g-metal", 4, "SPOT"),
        instance("a4x-maxgpu-4g-metal", 4, "SPOT"),
    ]
    assert await quotas(vendor) == older | {
        "GPUS_PER_GPU_FAMILY:NVIDIA_H100": (8 + 8, 32, "on-demand"),
        "GPUS_PER_GPU_FAMILY:NVIDIA_H200": (0, 0, "on-demand"),
        "PREEMPTIBLE_NVIDIA_H200_GPUS": (8, 64, "spot"),
        "PREEMPTIBLE_NVIDIA_GB200_GPUS": (4, 72, "spot"),
        "PREEMPTIBLE_NVIDIA_GB300_GPUS": (4 + 4, 144, "spot"),
    }
    rig.fake.at(1, "quotaInfos.get", reply=gce.quotas_failure(403, "PERMISSION_DENIED"))
    assert await quotas(vendor) == older
    rig.fake.at(1, "quotaInfos.get", reply=gce.quotas_failure(429, "RESOURCE_EXHAUSTED"))
    with pytest.raises(VendorError, match=r"throttled cloudquotas\.quotas\.get"):
        await quotas(vendor)


@on("gce")
async def test_gcp_reservations(rig):
    own, shared = f"projects/{gce.PROJECT}/reservations/named", "projects/other/reservations/open"
    entries = [{"id": id, "instanceType": "a", "zone": "b", "count": 1} for id in (own, shared)]
    listing = await rig.vendor(spec={"reservations": entries}).account.reservations()
    first = DiscoveredReservation(
        id="open", instance_type="g2-standard-4", zone=gce.ZONES[0], count=3, end=END
    )
    assert listing.found == [
        first,
        replace(first, id=own, instance_type="n1-standard-8-t4x2", count=1, end=None),
    ]
    assert [entry.id for entry in listing.out_of_sight] == [shared]
    assert (await rig.vendor(reservationBound=True).account.reservations()).found[0].reclaim_at == END


def refusal(rig, kind, call):
    if call != "GetServiceQuota":
        return rig.fake.error(kind)
    return ec2.quotas_failure(
        {"denied": "AccessDeniedException", "throttled": "TooManyRequestsException"}[kind]
    )


@on()
async def test_reading_changes_nothing_and_a_throttle_at_any_call_fails_it_whole(rig):
    await read_all(rig.vendor())
    calls = list(rig.fake.calls)
    assert all(re.search("^(Get|Describe|list_)|[.](get|aggregatedList)$", call) for call in calls)
    for number, call in enumerate(calls, start=1):
        rig.fake.at(number, reply=refusal(rig, "throttled", call))
        with pytest.raises(VendorError) as raised:
            await read_all(rig.vendor())
        assert (bool(raised.value.retry_after), isinstance(raised.value, Refused)) == (True, False), call


@pytest.mark.parametrize(
    ("rig", "call", "reading", "permission"),
    [
        ("ec2", "GetServiceQuota", "quotas", "servicequotas:GetServiceQuota"),
        ("ec2", "DescribeInstances", "quotas", "ec2:DescribeInstances"),
        ("ec2", "DescribeCapacityReservations", "reservations", "ec2:DescribeCapacityReservations"),
        ("aks", "list_usages", "quotas", "Microsoft.Compute/locations/usages/read"),
        ("aks", "list_skus", "quotas", "Microsoft.Compute/skus/read"),
        ("aks", "list_reservation_groups", "reservations", "capacityReservationGroups/read"),
        ("aks", "list_reservations", "reservations", "capacityReservations/read"),
        ("gce", "resources.get", "quotas", "compute.regions.get"),
        ("gce", "reservations.aggregatedList", "reservations", "compute.reservations.list"),
    ],
    indirect=["rig"],
)
async def test_a_denial_names_the_permission_and_spares_the_other_reading(rig, call, reading, permission):
    account = rig.vendor().account
    rig.fake.at(1, call, times=math.inf, reply=refusal(rig, "denied", call))
    with pytest.raises(Misconfigured, match=permission):
        await getattr(account, reading)()
    assert (await account.reservations()).found if reading == "quotas" else await account.quotas()


@on("gce")
async def test_gcp_quotas_of_the_region_do_not_need_those_of_the_project(rig):
    rig.fake.at(1, "projects.get", reply=rig.fake.error("denied"))
    assert list(await quotas(rig.vendor())) == ["NVIDIA_L4_GPUS"]


@on()
@pytest.mark.parametrize("text", ["{}", "<html>Sign in</html>"])
async def test_what_is_no_answer_does_not_pass_for_an_empty_account(rig, text):
    account = rig.vendor().account
    for read in (account.quotas, account.reservations):
        rig.fake.at(reply=Reply(200, text, {"Content-Type": "application/json"}))
        with pytest.raises(VendorError):
            await read()


class NodeClasses:
    """Stands in for the API client, which serves one EC2NodeClass."""

    def __init__(self, *reservations):
        self.node_class = {"metadata": {"name": "gpu"}, "status": {"capacityReservations": reservations}}

    async def request(self, method, path):
        resources = [{"kind": "EC2NodeClass", "name": "ec2nodeclasses"}]
        return {"versions": [{"groupVersion": "karpenter.k8s.aws/v1"}], "resources": resources}

    async def get(self, kind, name):
        return self.node_class


SELECTED = {
    "id": "cr-2",
    "instanceType": "p5.48xlarge",
    "availabilityZone": "us-east-1a",
    "endTime": "2027-03-02T11:30:00Z",
    "reservationType": "capacity-block",
}
BLOCK = DiscoveredReservation(
    id="cr-2", instance_type="p5.48xlarge", zone="us-east-1a", end=END, reclaim_at=END - timedelta(minutes=30)
)


def karpenter(rig, client=None, **spec):
    access = CloudAccess(endpoints={rig.CLOUD: rig.fake.url})
    context = VendorContext(client=client, cluster_id="c", namespace="n", clock=rig.clock, access=access)
    manifest = manifests.vendor(rig.CLOUD, **spec)
    manifest["spec"]["region"] = rig.REGION
    return build_vendor(load(GPUVendor, manifest), context)


@on("ec2")
async def test_karpenter_reads_only_its_node_class_unless_asked_for_more(rig, monkeypatch):
    monkeypatch.setattr(aws, "session", lambda access: pytest.fail("it looked for credentials"))
    readings, listing = await read_all(karpenter(rig, NodeClasses(SELECTED)))
    assert (readings, listing.found, rig.fake.calls) == ([], [BLOCK], [])


@on("ec2")
async def test_a_node_class_says_nothing_of_reservations_that_are_bought_as_on_demand(rig):
    entries = [{"instanceType": "g5.xlarge", "zone": "us-east-1a", "count": 1}]
    vendor = karpenter(
        rig, reservations=entries, karpenter={"capacityTypeMapping": {"reserved": "on-demand"}}
    )
    assert len((await vendor.account.reservations()).out_of_sight) == 1


@on("ec2")
async def test_karpenter_takes_counts_from_the_cloud_and_does_without_it(rig):
    vendor = karpenter(rig, NodeClasses(SELECTED), discovery={"quota": "Report"})
    rig.fake.at(reply=rig.fake.error("denied"))
    assert (await vendor.account.reservations()).found == [BLOCK]
    assert (await vendor.account.reservations()).found == [replace(BLOCK, count=2)]
    rig.fake.at(reply=rig.fake.error("throttled"))
    assert (await vendor.account.reservations()).found == [replace(BLOCK, count=2)]


@pytest.mark.parametrize(
    ("rig", "account"),
    [("ec2", {}), ("aks", {"account": arm.SUBSCRIPTION}), ("gce", {"account": gce.PROJECT})],
    indirect=["rig"],
)
async def test_karpenter_reads_the_same_quotas_once_asked_to(rig, account):
    asked = karpenter(rig, discovery={"quota": "Enforce", **account})
    assert await quotas(asked) == await quotas(rig.vendor()) != {}


ACCOUNT_CASES = [
    ("aws", {"quota": "Enforce"}, True),
    ("aws", {"account": "123"}, False),
    ("azure", {"quota": "Report"}, False),
    ("azure", {"quota": "Ignore"}, True),
    ("gcp", {"reservations": "All"}, True),
    ("gcp", {"quota": "Enforce", "account": "acme"}, True),
]


@pytest.mark.parametrize(("provider", "discovery", "valid"), ACCOUNT_CASES)
def test_an_account_is_named_only_where_it_is_needed(provider, discovery, valid):
    manifest = manifests.vendor(provider, discovery=discovery)
    if valid:
        assert validate(GPUVendor, manifest).spec.discovery
    else:
        with pytest.raises(BadInput, match=r"discovery\.account"):
            validate(GPUVendor, manifest)


@on("ec2")
@pytest.mark.parametrize("old_botocore", [False, True])
async def test_aws_counts_hidden_managed_instances_if_botocore_can_ask(rig, monkeypatch, old_botocore):
    await rig.running(rig.vendor(), rig.request("managed"))
    rig.fake.hidden = set(rig.fake.instances)
    build = aws.client

    def without_the_parameter(access, service, *args, **options):
        client = build(access, service, *args, **options)
        if service == "ec2":
            shape = client.meta.service_model.operation_model("DescribeInstances").input_shape
            del shape.members["IncludeManagedResources"]
        return client

    if old_botocore:
        monkeypatch.setattr(aws, "client", without_the_parameter)
    used, *_ = (await quotas(rig.vendor()))["Running On-Demand G and VT instances"]
    assert used == (0 if old_botocore else 4)
