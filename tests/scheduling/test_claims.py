"""What volumes and device claims make the planner buy."""

from dataclasses import replace

import pytest

from gpupool.api.labels import HOSTNAME
from gpupool.api.node import Node
from gpupool.api.pod import Pod
from gpupool.api.resource_slice import DeviceTaintRule, ResourceSlice, with_devices
from gpupool.planner.plan import plan
from gpupool.planner.preferences import assign_pools
from gpupool.pools.state.workloads import workload_of
from gpupool.scheduling.equivalence import planned_key, shape_key
from tests.planner.kit import menu, offer, pod, pod_json, vendor
from tests.scheduling import kit
from tests.scheduling.kit import DRA_GPU, ZONES, A, B, C, device_claim, memory, mounts, product, resolved

BOUND = kit.volume_claim("data")
NOTEBOOK = pod(volumes=mounts("data"))


def outcome(pods, objects, *, live=True, where=lambda node: node.offering.zone, **options):
    """Return where the first pod's node is and what is unchecked, or else why it gets no node."""
    result = plan(menu(**options), resolved(pods, objects, live=live))
    if result.unplaced:
        return result.unplaced[0].reason.message
    return where(result.nodes[0]), *result.nodes[0].pods[0].needs.unchecked


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        pytest.param([BOUND, kit.volume("data", C)], (C,), id="the third zone"),
        pytest.param([BOUND, kit.volume("data", B, key="topology.ebs.csi.aws.com/zone")], (B,), id="EBS"),
        pytest.param([BOUND, kit.volume("data", "elsewhere", B)], (B,), id="a regional disk"),
        pytest.param([BOUND, kit.volume("data")], (None,), id="a file share"),
        pytest.param(
            [BOUND, kit.volume("data") | {"metadata": {"name": "data", "labels": {kit.ZONE: f"x__{B}"}}}],
            (B,),
            id="zones in a label",
        ),
        pytest.param([kit.volume_claim("data", "fast"), kit.storage_class("fast", B)], (B,), id="a class"),
        pytest.param([kit.volume_claim("data", "fast"), kit.storage_class("fast")], (None,), id="any zone"),
        pytest.param(
            [BOUND, kit.volume("data", "z1", key="csi.example.com/zone")],
            (None, "a volume's topology label"),
            id="an unknown driver",
        ),
        pytest.param(
            [kit.volume_claim("data", "fast"), kit.storage_class("fast", mode="Immediate")],
            'its PersistentVolumeClaim "data" is not bound',
            id="not bound",
        ),
        pytest.param([], 'its PersistentVolumeClaim "data" is missing or being deleted', id="missing"),
        pytest.param(
            [BOUND, kit.volume("data", "us-west-2a")],
            f"no offer has {kit.ZONE}=us-west-2a, which its volumes or devices need "
            f"(the pool offers {A}, {B}, {C})",
            id="another region",
        ),
    ],
)
def test_a_volume_decides_the_zone(objects, expected):
    assert outcome([NOTEBOOK], objects, vendors=[vendor(zones=ZONES)]) == expected


def test_no_node_is_bought_for_a_volume_on_another_nodes_disk():
    assert outcome([NOTEBOOK], [BOUND, kit.volume("data", "old", key=HOSTNAME)]).startswith("no offer has")


def test_a_claim_that_files_do_not_have_is_unchecked():
    assert outcome([NOTEBOOK], [], live=False) == (None, "a volume whose PersistentVolumeClaim is not known")


def test_the_first_pod_of_a_shared_unbound_claim_would_fix_the_zone():
    objects = [kit.volume_claim("data", "fast"), kit.storage_class("fast")]
    shared = [NOTEBOOK, replace(NOTEBOOK, name="other")]
    assert outcome(shared, objects) == (None, "a volume that other pods claim too")


def test_a_pod_keeps_its_keys_whatever_becomes_of_its_volume():
    states = [resolved([NOTEBOOK], objects)[0] for objects in ([], [BOUND], [BOUND, kit.volume("data", C)])]
    assert len({(shape_key(p.needs), planned_key(p), workload_of(p)) for p in (NOTEBOOK, *states)}) == 1


CARDS = [
    offer("l4", 1, "1"),
    offer("l4-x4", 4, "3"),
    offer("a100", 1, "4", model="A100-40GB"),
    offer("h100", 1, "7", model="H100"),
    offer("amd", 1, "0.5", model="MI300X"),
]
CLAIMING = pod(gpus=0, resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "gpu"}])
ON_DRA = {
    "offers": CARDS,
    "vendors": [vendor(gpuResourceName=DRA_GPU)],
    "where": lambda n: str(n.offering)[:-10],
}


@pytest.mark.parametrize(
    ("count", "selectors", "expected"),
    [
        (1, [], ("l4",)),
        (2, [], ("l4-x4",)),
        (1, [product(" == 'NVIDIA H100 80GB HBM3'")], ("h100",)),
        (1, [product('.lowerAscii().matches("^.*(a100|h100).*$")')], ("a100",)),
        (1, [product(".startsWith('NVIDIA A100')")], ("a100",)),
        (1, ["device.attributes['gpu.nvidia.com'].architecture == 'Hopper'"], ("h100",)),
        (1, [memory(".compareTo(quantity('40Gi')) >= 0")], ("a100",)),
        (1, [memory(".isGreaterThan(quantity('40Gi'))")], ("h100",)),
        (1, [product(".contains('100') &&\n ") + memory(".isLessThan(quantity('50Gi'))")], ("a100",)),
        (1, [product(".matches('(.*)*x')")], ("l4", "a device selector")),
        (1, ["!(true && " + product(".contains('H100')") + " && true)"], ("l4", "a device selector")),
        (1, [product(" == 'a' || ") + product(" == 'b'")], ("l4", "a device selector")),
        (
            1,
            ["device.attributes['gpu.nvidia.com'].type == 'mig'"],
            "it claims a device of type mig, and not a whole GPU",
        ),
    ],
)
def test_a_claim_decides_the_machine(count, selectors, expected):
    assert outcome([CLAIMING], [device_claim("gpu", count, *selectors, template=True)], **ON_DRA) == expected


def test_the_selectors_of_a_device_class_count():
    objects = [
        device_claim("gpu", device_class="big", template=True),
        kit.device_class("big", product(".contains('H100')")),
    ]
    assert outcome([CLAIMING], objects, **ON_DRA) == ("h100",)


def test_a_node_with_a_device_plugin_is_not_bought_for_a_claim():
    assert outcome([CLAIMING], [device_claim("gpu", template=True)]) == (
        f"it requests {DRA_GPU}, which none of the pool's machines has: "
        "set it as a GPUVendor's gpuResourceName"
    )


@pytest.mark.parametrize("objects", [[], [device_claim("nic", device_class="dra.net")]])
def test_a_gpu_request_beside_a_claim_for_another_device_is_served(objects):
    both = pod(resourceClaims=[{"name": "nic", "resourceClaimName": "nic"}])
    assert outcome([both], objects) == (None, "a claim for devices other than GPUs")


def test_a_pod_that_claims_no_gpu_belongs_to_no_pool():
    objects = [device_claim("gpu", device_class="dra.net", template=True)]
    assert assign_pools(resolved([CLAIMING], objects), [menu().pool], lambda name: menu()) == {}


def test_the_gpus_of_a_shared_claim_count_once():
    claim = device_claim("gpu", 2)
    sharing = [pod(name, 0, resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}]) for name in "ab"]
    assert [p.needs.request(DRA_GPU) for p in resolved(sharing, [claim])] == [2, 0]
    claim["status"] = {"allocation": {"devices": {"results": [{"driver": "gpu.nvidia.com"}] * 2}}}
    waiting, bound = resolved([sharing[0], replace(sharing[1], node_name="node")], [claim])
    assert (waiting.needs.request(DRA_GPU), bound.needs.request(DRA_GPU)) == (0, 2)
    assert waiting.needs.blocker == "it must run on the node that has the GPUs of claim ml/gpu"


def test_a_nodes_gpus_are_those_of_its_newest_slices():
    slices = [ResourceSlice.from_json(kit.resource_slice("a", n, generation=g)) for n, g in ((3, 2), (4, 1))]
    node = with_devices(Node(name="a", allocatable={"cpu": 1}), slices)
    assert node.allocatable == {"cpu": 1, DRA_GPU: 3}
    assert node.labels == {"nvidia.com/gpu.product": "NVIDIA-L4", "nvidia.com/gpu.memory": "23034"}
    assert with_devices(node, []).allocatable == {"cpu": 1}


@pytest.mark.parametrize(("effect", "gpus"), [("NoSchedule", 1), ("NoExecute", 1), ("None", 2)])
def test_a_gpu_that_its_driver_has_tainted_is_not_room(effect, gpus):
    raw = kit.resource_slice("a", 2)
    raw["spec"]["devices"][0]["taints"] = [{"key": "gpu.nvidia.com/xid", "effect": effect}]
    assert len(ResourceSlice.from_json(raw).gpus) == gpus


@pytest.mark.parametrize(
    ("capacity", "expected"), [({"memory": "30Gi"}, ("a100",)), ({"cores": "2"}, ("l4", "a device selector"))]
)
def test_a_request_for_capacity_rules_out_smaller_gpus(capacity, expected):
    claim = device_claim("gpu", template=True)
    claim["spec"]["spec"]["devices"]["requests"][0]["exactly"]["capacity"] = {"requests": capacity}
    assert outcome([CLAIMING], [claim], **ON_DRA) == expected


@pytest.mark.parametrize("resource", ["nvidia.com/gpu", DRA_GPU])
def test_an_extended_resource_that_a_driver_serves_takes_its_gpus_once(resource):
    raw = pod_json(nodeName="node")
    raw["spec"]["containers"][0]["resources"]["limits"] = {resource: 2}
    mapping = {"containerName": "main", "resourceName": resource, "requestName": "gpu"}
    raw["status"] = {
        "extendedResourceClaimStatus": {"resourceClaimName": "made", "requestMappings": [mapping]}
    }
    claim = device_claim("made", 2)
    claim["status"] = {"allocation": {"devices": {"results": [{"driver": "gpu.nvidia.com"}] * 2}}}
    assert resolved([Pod.from_json(raw)], [claim])[0].needs.request(DRA_GPU) == 2


@pytest.mark.parametrize(
    ("rule", "gpus"),
    [
        pytest.param(kit.taint_rule({"pool": "a"}), 0, id="a node"),
        pytest.param(kit.taint_rule({"pool": "a", "device": "gpu-1"}, "NoExecute"), 1, id="one GPU"),
        pytest.param(kit.taint_rule({"pool": "b"}), 2, id="another node"),
        pytest.param(kit.taint_rule({"pool": "a", "driver": "dra.net"}), 2, id="another driver"),
        pytest.param(kit.taint_rule({"pool": "a"}, "None"), 2, id="a trial run"),
        pytest.param(kit.taint_rule({"pool": "a", "deviceClassName": "nic"}), 2, id="by class"),
        pytest.param(
            kit.taint_rule({"pool": "a", "deviceClassName": "gpu.nvidia.com"}), 0, id="by the driver's class"
        ),
        pytest.param(
            kit.taint_rule({"pool": "a", "selectors": [{"cel": {"expression": "false"}}]}), 2, id="by CEL"
        ),
        pytest.param(kit.taint_rule(None), 2, id="no selector"),
        pytest.param(kit.taint_rule({}), 2, id="a replacement would be no better"),
    ],
)
def test_a_gpu_that_a_rule_taints_is_not_room(rule, gpus):
    slices, rules = [ResourceSlice.from_json(kit.resource_slice("a", 2))], [DeviceTaintRule.from_json(rule)]
    assert with_devices(Node(name="a"), slices, list(filter(None, rules))).allocatable == {DRA_GPU: gpus}


HELD = (
    'DeviceTaintRule "held" taints the GPUs of every node, '
    "and its request for GPUs does not tolerate example.com/held"
)


@pytest.mark.parametrize(
    ("selector", "tolerations", "expected"),
    [
        ({}, [], HELD),
        ({"driver": "gpu.nvidia.com"}, [{"key": "other", "operator": "Exists"}], HELD),
        ({}, [{"key": "example.com/held", "operator": "Exists"}], ("l4",)),
        ({"driver": "dra.net"}, [], ("l4",)),
        ({"pool": "a"}, [], ("l4",)),
        ({"device": "gpu-0"}, [], ("l4", "a DeviceTaintRule for one GPU of every node")),
    ],
)
def test_no_node_is_bought_whose_gpus_a_rule_would_taint(selector, tolerations, expected):
    claim = device_claim("gpu", template=True)
    claim["spec"]["spec"]["devices"]["requests"][0]["exactly"]["tolerations"] = tolerations
    assert outcome([CLAIMING], [claim, kit.taint_rule(selector)], **ON_DRA) == expected


def by_cel(*expressions):
    return {"selectors": [{"cel": {"expression": expression}} for expression in expressions]}


IS_L4 = product(".contains('L4')")


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        pytest.param({"deviceClassName": "gpu.nvidia.com"}, HELD, id="the class of all GPUs"),
        pytest.param({"deviceClassName": "mig.nvidia.com"}, ("l4",), id="the class of MIG devices"),
        pytest.param({"deviceClassName": "nic"}, ("l4",), id="the class of other devices"),
        pytest.param(by_cel('device.driver == "gpu.nvidia.com"'), HELD, id="the driver"),
        pytest.param(by_cel("device.driver == 'dra.net'", "odd()"), ("l4",), id="another driver"),
        pytest.param(by_cel(product(".contains('H100')")), ("l4",), id="another product"),
        pytest.param(by_cel(IS_L4, memory(".isGreaterThan(quantity('70Gi'))")), ("l4",), id="half a match"),
        pytest.param(by_cel("odd()"), ("l4", "a DeviceTaintRule's selector"), id="not understood"),
    ],
)
def test_a_rule_may_select_by_class_or_cel(selector, expected):
    objects = [device_claim("gpu", template=True), kit.device_class(), kit.taint_rule(selector)]
    assert outcome([CLAIMING], objects, **ON_DRA) == expected


@pytest.mark.parametrize(
    "selector",
    [{"deviceClassName": "small"}, by_cel(IS_L4), by_cel(memory(".isLessThan(quantity('30Gi'))"))],
)
def test_another_model_is_bought_if_a_rule_taints_the_cheapest(selector):
    objects = [device_claim("gpu", template=True), kit.device_class("small", IS_L4), kit.taint_rule(selector)]
    result = outcome([CLAIMING], objects, **ON_DRA)
    assert isinstance(result, tuple)
    assert result[0] != "l4"


def test_a_request_without_a_claim_tolerates_no_device_taint():
    raw = pod_json()
    raw["spec"]["containers"][0]["resources"]["limits"] = {DRA_GPU: 1}
    assert outcome([Pod.from_json(raw)], [kit.taint_rule({})], **ON_DRA) == HELD
    assert outcome([pod()], [kit.taint_rule({})]) == (None,)


def marked(raw, annotations, **metadata):
    return raw | {"metadata": raw["metadata"] | {"annotations": annotations} | metadata}


@pytest.mark.parametrize(
    "claim",
    [
        pytest.param(BOUND | {"status": {"phase": "Lost"}}, id="its volume was deleted"),
        pytest.param(
            marked(BOUND, {"volume.beta.kubernetes.io/storage-class": "fast"}), id="it only names a volume"
        ),
    ],
)
def test_a_claim_that_names_a_volume_may_not_be_bound(claim):
    objects = [claim, kit.volume("data", C), kit.storage_class("fast")]
    assert outcome([NOTEBOOK], objects) == 'its PersistentVolumeClaim "data" is not bound'
    assert outcome([NOTEBOOK], objects, live=False, vendors=[vendor(zones=ZONES)]) == (C,)


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        pytest.param({}, (C,), id="the newest default class"),
        pytest.param({"volume.beta.kubernetes.io/storage-class": "old"}, (B,), id="the beta annotation"),
        pytest.param(
            {"volume.kubernetes.io/selected-node": "a"},
            (C, "a volume that is being provisioned for one node"),
            id="a node is selected",
        ),
    ],
)
def test_which_class_provisions_a_claim(annotations, expected):
    classes = [
        marked(kit.storage_class(name, zone), {f"{group}/is-default-class": "true"}, creationTimestamp=made)
        for name, zone, group, made in (
            ("old", B, "storageclass.kubernetes.io", "2025-01-01T00:00:00Z"),
            ("recent", C, "storageclass.beta.kubernetes.io", "2026-01-01T00:00:00Z"),
        )
    ]
    claim = marked(BOUND, annotations) | {"spec": {}}
    assert outcome([NOTEBOOK], [claim, *classes], vendors=[vendor(zones=ZONES)]) == expected


@pytest.mark.parametrize("owner", ["its-uid", "a-predecessor", None])
def test_the_claim_of_an_ephemeral_volume_must_belong_to_the_pod(owner):
    scratch = replace(pod(volumes=[{"name": "tmp", "ephemeral": {}}]), uid="its-uid")
    claim = kit.volume_claim("web-tmp", "fast")
    claim["metadata"]["ownerReferences"] = [{"uid": owner, "controller": True}] if owner else []
    refusal = 'its PersistentVolumeClaim "web-tmp" was not created for this pod'
    assert outcome([scratch], [claim, kit.storage_class("fast")]) == (
        (None,) if owner == "its-uid" else refusal
    )
