"""`plan` prices a gang only if the controller would buy for it under its PodGroup's requirements."""

import json

import pytest

from tests.cli.test_plan import ANYWHERE, nodes, run  # noqa: F401
from tests.cli.test_plan_jobs import pool_of, unplaced
from tests.cli.test_plan_kinds import CPU_ONLY, TEMPLATE, document, volcano_job
from tests.scheduling.kit import device_claim

ZONE, HOST, RACK = "topology.kubernetes.io/zone", "kubernetes.io/hostname", "example.com/rack"
HARD = {"networkTopology": {"highestTierAllowed": 1}}


def of_kubernetes(key=None, minimum=4, template=TEMPLATE, **spec):
    """Return a Job of four pods and its PodGroup. A minimum of 0 stands for the policy `basic`."""
    member = {"spec": template["spec"] | {"schedulingGroup": {"podGroupName": "g"}}}
    spec["schedulingPolicy"] = {"gang": {"minCount": minimum}} if minimum else {"basic": {}}
    spec["schedulingConstraints"] = {"topology": [{"key": key}] if key else []}
    job = document("batch", "Job", {"parallelism": 4, "template": member})
    return [job, document("scheduling.k8s.io", "PodGroup", spec, "g")]


def of_kai(**spec):
    """Return two pods for each of the subgroups a and b, and their PodGroup."""
    member = {"spec": TEMPLATE["spec"] | {"schedulerName": "kai-scheduler"}}
    marks = {
        name: {"annotations": {"pod-group-name": "g"}, "labels": {"kai.scheduler/subgroup-name": name}}
        for name in "ab"
    }
    jobs = (
        document("batch", "Job", {"parallelism": 2, "template": member | {"metadata": metadata}}, f"w-{name}")
        for name, metadata in marks.items()
    )
    return [*jobs, document("scheduling.run.ai", "PodGroup", {"minMember": 2, **spec}, "g")]


def task(name, replicas, minimum, template=TEMPLATE):
    return {"name": name, "replicas": replicas, "minAvailable": minimum, "template": template}


def subgroups(**minimums):
    return [{"name": name, "minMember": minimum} for name, minimum in minimums.items()]


REFUSED = {
    "a rack": (of_kubernetes(RACK), RACK),
    "a rack for a group that is no gang": (of_kubernetes(RACK, 0), RACK),
    "no machine holds all pods": (of_kubernetes(HOST), HOST),
    "KAI's level": (of_kai(topologyConstraint={"requiredTopologyLevel": RACK}), RACK),
    "a parent": (of_kubernetes(parentCompositePodGroupName="all"), 'CompositePodGroup "all"'),
    "too few pods": (of_kubernetes(minimum=5), "only 4 of its minimum of 5"),
    "a subgroup has too few pods": (of_kai(subGroups=subgroups(a=1, b=3)), '"b" lacks 1'),
    "a hard network topology": ([volcano_job({"replicas": 4}, **HARD)], "networkTopology is hard"),
    "also with a minimum of 1": ([volcano_job({"replicas": 4}, minAvailable=1, **HARD)], "is hard"),
    "that of a partition": (
        [volcano_job({"replicas": 4, "partitionPolicy": {"partitionSize": 2, **HARD}})],
        "networkTopology is hard",
    ),
}


@pytest.mark.parametrize(("documents", "reason"), REFUSED.values(), ids=REFUSED)
def test_nothing_is_priced_for_a_gang_that_could_not_start(run, documents, reason):  # noqa: F811
    result = run([*pool_of(9), *documents])
    assert (result.exit_code, nodes(result)) == (1, [])
    assert [reason in found for found in unplaced(result)] == [True] * 4


SERVED = {
    "a zone": of_kubernetes(ZONE),
    "pods beyond the minimum": of_kubernetes(ZONE, 2),
    "a group that is no gang": of_kubernetes(ZONE, 0),
    "soft": [volcano_job({"replicas": 4}, networkTopology={"mode": "soft", "highestTierAllowed": 1})],
}


@pytest.mark.parametrize("documents", SERVED.values(), ids=SERVED)
def test_a_topology_that_can_be_met_is_planned(run, documents):  # noqa: F811
    result = run([*pool_of(9), *documents])
    assert (result.exit_code, nodes(result, "zone")) == (0, ["us-east-1a"] * 4)


def test_a_gang_on_one_host_gets_one_node(run):  # noqa: F811
    assert nodes(run(of_kubernetes(HOST), *ANYWHERE)) == ["g5.12xlarge"]


def test_pods_beyond_the_minimum_get_no_node_outside_the_domain(run):  # noqa: F811
    result = run([*pool_of(9), *of_kubernetes(HOST, 1)])
    assert (len(nodes(result)), len(unplaced(result))) == (1, 3)


def test_pods_beyond_the_minimum_get_no_second_host(run):  # noqa: F811
    assert len(nodes(run(of_kubernetes(HOST, 2), *ANYWHERE))) == 1


def test_a_zone_that_must_be_shared_needs_known_zones(run):  # noqa: F811
    result = run(of_kubernetes(ZONE), *ANYWHERE)
    assert (nodes(result), ZONE in unplaced(result)[0]) == ([], True)


PARTS = {
    "tasks": [volcano_job(tasks=[task("a", 2, 1), task("b", 2, 1)])],
    "a task without GPUs": [
        volcano_job(tasks=[task("cpu", 1, 1, CPU_ONLY), task("a", 2, 1), task("b", 2, 1)])
    ],
    "spare pods of one task do not stand in for another's": [
        volcano_job(tasks=[task("cpu", 5, 1, CPU_ONLY), task("a", 2, 1), task("b", 2, 1)])
    ],
    "subgroups": of_kai(subGroups=subgroups(a=1, b=1)),
}


@pytest.mark.parametrize("documents", PARTS.values(), ids=PARTS)
def test_each_part_gets_its_minimum(run, documents):  # noqa: F811
    planned = json.loads(run([*pool_of(2), *documents]).stdout)["nodes"]
    assert sorted(pod for node in planned for pod in node["pods"]) == ["default/w-a-0", "default/w-b-0"]


def test_a_gang_that_shares_one_claim_for_gpus_gets_nothing(run):  # noqa: F811
    claims = [{"name": "gpus", "resourceClaimTemplateName": "t"}]
    template = {"spec": CPU_ONLY["spec"] | {"resourceClaims": claims}}
    documents = of_kubernetes(template=template, resourceClaims=claims)
    result = run([*documents, device_claim("t", namespace="default", template=True)], *ANYWHERE)
    assert (nodes(result), "GPUs of claim default/g-t" in unplaced(result)[0]) == ([], True)


def test_a_gang_does_not_wait_for_its_shared_claim_of_other_devices(run):  # noqa: F811
    claims = [{"name": "link", "resourceClaimTemplateName": "t"}]
    template = {"spec": TEMPLATE["spec"] | {"resourceClaims": claims}}
    link = device_claim("t", device_class="link.example.com", namespace="default", template=True)
    result = run([*pool_of(9), *of_kubernetes(template=template, resourceClaims=claims), link])
    assert (result.exit_code, len(nodes(result))) == (0, 4)


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        (of_kubernetes(5), "a topology key must be the name of a label"),
        (of_kai(subGroups=subgroups(a="1")), "minMember must be a whole number"),
        (of_kai(minTaskMember={"a": -1}), "minTaskMember.a must be a whole number"),
        ([volcano_job({"replicas": 10**9, "template": CPU_ONLY})], "more than 100,000 pods without GPUs"),
    ],
)
def test_a_bad_pod_group_is_a_clear_error(run, documents, message):  # noqa: F811
    result = run(documents, *ANYWHERE)
    assert (result.exit_code, message in result.stderr) == (2, True)
