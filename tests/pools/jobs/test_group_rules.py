"""Nodes are bought for a gang only if they satisfy its PodGroup's topology and the minimums of its parts."""

from dataclasses import replace

import pytest

from gpupool.api import labels
from gpupool.api.claim import Reason
from gpupool.api.gang import PART_LABELS, Gang, GangKind
from gpupool.api.pod import DeviceClaimRef
from gpupool.api.pod_group import PodGroup
from gpupool.scheduling.jobs import JobObjects, find_jobs
from tests.planner.kit import NOW, pod
from tests.pools.jobs.kit import A, B, JobWorld
from tests.pools.simulation import HOUR

KUBERNETES, VOLCANO, KAI = GangKind.KUBERNETES, GangKind.VOLCANO, GangKind.KAI
RACK = "example.com/rack"


def within(key, world, policy=None, **shape):
    spec = {
        "schedulingPolicy": policy or {"gang": {"minCount": 4}},
        "schedulingConstraints": {"topology": [{"key": key}]},
    }
    world.pod_groups[KUBERNETES] = {"ml/train": PodGroup.from_json(KUBERNETES, {"spec": spec})}
    return world.gang("train", 4, schedulingGroup={"podGroupName": "train"}, **shape)


@pytest.mark.parametrize("key", [labels.ZONE, labels.REGION, labels.POOL, labels.INSTANCE_TYPE])
@pytest.mark.parametrize("spec", [{}, {"group": {"size": 4}}])
def test_a_key_that_is_known_in_advance_is_served(key, spec):
    world = within(key, JobWorld(**spec)).run(HOUR)
    assert (len(world.ordered), len(set(world.zones())), len(world.running())) == (4, 1, 4)


def test_a_label_of_the_pools_template_is_known_in_advance():
    assert len(within(RACK, JobWorld(template={"labels": {RACK: "a"}})).run(HOUR).running()) == 4


def test_a_gang_on_one_host_gets_one_node():
    world = within(labels.HOSTNAME, JobWorld(preferences=[{"instanceTypes": ["one", "four"]}])).run(HOUR)
    assert (len(world.ordered), len(world.running())) == (1, 4)


@pytest.mark.parametrize(
    ("key", "options"),
    [
        pytest.param(RACK, {}, id="the cloud chooses the rack"),
        pytest.param(RACK, {"group": {"size": 4}}, id="also for a group"),
        pytest.param(labels.ZONE, {"zones": ()}, id="no zone is known"),
        pytest.param(labels.HOSTNAME, {}, id="no machine holds all pods"),
    ],
)
def test_nothing_is_bought_if_the_nodes_might_not_share_a_domain(key, options):
    world = within(key, JobWorld(**options)).run(HOUR)
    assert (world.ordered, world.reasons()) == ([], {"NoOfferFits"})
    assert all(key in why.message for _, why in world.decision.unserved)


def test_the_topology_also_binds_a_group_that_is_no_gang():
    world = within(RACK, JobWorld(), {"basic": {}}).run(HOUR)
    assert world.ordered == []
    assert f"its PodGroup needs nodes with the same {RACK}" in world.decision.unserved[0][1].message


def test_a_lost_member_gets_no_node_outside_the_zone_of_the_others():
    world = within(labels.ZONE, JobWorld({B: 0})).run(HOUR)
    world.stock = {A: 3}
    world.fail(world.live()[0], Reason.MACHINE_LOST)
    world.run(HOUR)
    assert (len(world.running()), B in world.zones()) == (3, False)


def level(key):
    return {"topologyConstraint": {"requiredTopologyLevel": key, "preferredTopologyLevel": RACK}}


def in_subgroups(of_leaves, of_parent=None, of_gang=None, *, labelled=True):
    """Return a world with a gang of KAI whose subgroups a and b each fill one machine."""
    world = JobWorld(preferences=[{"instanceTypes": ["one", "four"]}])
    leaves = [{"name": name, "minMember": 4, "parent": "top"} | level(of_leaves) for name in "ab"]
    spec = {"minMember": 8, "subGroups": [{"name": "top"} | level(of_parent), *leaves]} | level(of_gang)
    world.pod_groups[KAI] = {"ml/train": PodGroup.from_json(KAI, {"spec": spec})}
    for name in "ab":
        world.gang(name, 4, labels={PART_LABELS[KAI]: name} if labelled else {})
    for name in list(world.pods):
        world.change(name, gang=Gang(KAI, "ml", "train"))
    return world.run(HOUR)


@pytest.mark.parametrize("above", [(), (labels.ZONE,), (labels.ZONE, labels.REGION)])
def test_each_subgroup_of_kai_gets_its_own_host(above):
    world = in_subgroups(labels.HOSTNAME, *above)
    assert ([claim.spec.instance_type for claim in world.live()], len(world.running())) == (["four"] * 2, 8)


@pytest.mark.parametrize(
    ("levels", "labelled"),
    [
        pytest.param((labels.ZONE, labels.HOSTNAME), True, id="the parent needs one host"),
        pytest.param((labels.HOSTNAME, None, RACK), True, id="the gang needs one rack"),
        pytest.param((labels.HOSTNAME,), False, id="the pods do not name their subgroups"),
    ],
)
def test_the_levels_above_a_subgroup_count_too(levels, labelled):
    assert in_subgroups(*levels, labelled=labelled).ordered == []


def test_a_level_that_may_be_an_alias_is_explained():
    world = in_subgroups(None, None, "zone")
    assert world.ordered == []
    assert "alias" in world.decision.unserved[0][1].message


def test_a_members_own_affinity_may_select_a_pod_outside_the_gang():
    world = JobWorld().gang("cache", 1, labels={"app": "cache"}, nodeSelector={labels.ZONE: B}).run(HOUR)
    term = {"topologyKey": labels.ZONE, "labelSelector": {"matchLabels": {"app": "cache"}}}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    assert within(labels.REGION, world, affinity=affinity).run(HOUR).zones() == [B] * 5


def served(kind, spec, *, labelled=True, running=(), claims=()):
    """Return the pods of a0, a1, b0 and b1 that get nodes together, or the reason why none does."""
    members = [
        replace(
            pod(name, labels={PART_LABELS[kind]: name[0]} if labelled and kind in PART_LABELS else {}),
            uid=name,
            gang=Gang(kind, "ml", "train"),
            unschedulable=True,
            node_name="node" if name in running else None,
            device_claims=claims,
        )
        for name in ("a0", "a1", "b0", "b1")
    ]
    group = PodGroup.from_json(kind, {"spec": spec, "status": {"phase": "Inqueue"}})
    for job in find_jobs(members, JobObjects(pod_groups={kind: {"ml/train": group}}), (), bool, NOW):
        return job.obstacle.reason if job.obstacle else " ".join(sorted(found.name for found in job.pods))
    return "one by one"


ALL = "a0 a1 b0 b1"
TASKS = {"minTaskMember": {"a": 1, "b": 1}}
LEAVES = [{"name": "a", "minMember": 1, "parent": "top"}, {"name": "b", "minMember": 2, "parent": "top"}]


@pytest.mark.parametrize(
    ("kind", "spec", "expected"),
    [
        pytest.param(VOLCANO, TASKS, "a0 b0", id="each task gets its minimum"),
        pytest.param(VOLCANO, {"minTaskMember": {"b": 3}}, "a0 a1", id="above minMember they do not count"),
        pytest.param(VOLCANO, {"minTaskMember": {"c": 1}}, "GangIncomplete", id="a task has no pods"),
        pytest.param(VOLCANO, {"subGroupPolicy": [{"minSubGroups": 1}]}, ALL, id="subgroups are counted"),
        pytest.param(KAI, {"subGroups": [{"name": "top", "minMember": 2}, *LEAVES]}, "a0 b0 b1", id="kai"),
        pytest.param(VOLCANO, {"networkTopology": {"highestTierAllowed": 0}}, "Unsupported", id="hard"),
        pytest.param(
            VOLCANO,
            {"subGroupPolicy": [{"networkTopology": {"mode": "hard", "highestTierName": "rack"}}]},
            "Unsupported",
            id="hard for a subgroup",
        ),
        pytest.param(
            VOLCANO, {"networkTopology": {"mode": "soft", "highestTierAllowed": 1}}, "a0 a1", id="soft"
        ),
        pytest.param(KUBERNETES, {"parentCompositePodGroupName": "all"}, "Unsupported", id="a parent"),
    ],
)
def test_which_pods_of_a_gang_get_nodes(kind, spec, expected):
    assert served(kind, {"minMember": 2} | spec) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({"labelled": False}, ALL, id="the pods do not name their tasks"),
        pytest.param({"running": ["a1"]}, "b0", id="one task has its minimum"),
        pytest.param({"running": ["a0", "b0"]}, "one by one", id="the gang has started"),
    ],
)
def test_the_minimums_of_tasks_count_until_the_gang_starts(options, expected):
    assert served(VOLCANO, {"minMember": 2} | TASKS, **options) == expected


@pytest.mark.parametrize(
    ("claim", "expected"),
    [
        pytest.param(DeviceClaimRef(None, "shared"), "GangIncomplete", id="not made yet"),
        pytest.param(DeviceClaimRef("train-link", "shared"), ALL, id="made"),
        pytest.param(DeviceClaimRef(None, "own"), ALL, id="not shared"),
    ],
)
def test_a_gang_waits_for_its_shared_claim(claim, expected):
    spec = {
        "schedulingPolicy": {"gang": {"minCount": 4}},
        "resourceClaims": [{"name": "link", "resourceClaimTemplateName": "shared"}],
    }
    assert served(KUBERNETES, spec, claims=(claim,)) == expected
