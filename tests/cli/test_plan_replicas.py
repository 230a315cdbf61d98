"""`plan` gives each pod what its controller would: its own labels, exclusive placement, default resources."""

import json

import pytest

from gpupool.manifests.load import Manifest
from gpupool.manifests.workloads import expand
from tests.cli.test_plan import ANYWHERE, nodes, run  # noqa: F401
from tests.cli.test_plan_jobs import pool_of, unplaced
from tests.cli.test_plan_kinds import (
    CPU_ONLY,
    GPU,
    TEMPLATE,
    TRAIN_JOB,
    document,
    inference,
    lws,
    mpi_job,
    pytorch,
    ray,
    replicated_job,
    training_runtime,
    volcano_job,
)
from tests.planner.kit import pool_json, vendor_json

LWS, JOB_SET = "leaderworkerset.sigs.k8s.io/", "jobset.sigs.k8s.io/"
ZONE, HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
COMPLETION, REPLICA = "batch.kubernetes.io/job-completion-index", "training.kubeflow.org/replica-index"
EXCLUSIVE_JOBS, EXCLUSIVE_GROUPS = f"alpha.{JOB_SET}exclusive-topology", f"{LWS}exclusive-topology"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def pods_of(*documents):
    return expand([Manifest("test", body) for body in documents], ()).pods


def with_spec(**fields):
    return {"spec": TEMPLATE["spec"] | fields}


def job_set(*jobs, name="w", **metadata):
    jobs = jobs or [replicated_job("a", TEMPLATE, 2, parallelism=2)]
    return document("jobset.x-k8s.io", "JobSet", {"replicatedJobs": list(jobs)}, name, **metadata)


def annotated(body, annotations):
    return body | {"metadata": body.get("metadata", {}) | {"annotations": annotations}}


def stateful_set(replicas=2, template=TEMPLATE, **spec):
    return document("apps", "StatefulSet", {"replicas": replicas, "template": template, **spec})


def job(**spec):
    return document("batch", "Job", {"template": TEMPLATE, "parallelism": 2, **spec})


def subgroups(size, **policy):
    return lws(size=size, subGroupPolicy={"subGroupSize": 2, **policy})


def kubeflow(kind, field, *roles):
    replicas = {role: {"replicas": 2 if role == "Worker" else 1, "template": TEMPLATE} for role in roles}
    return document("kubeflow.org", kind, {field: replicas})


def ray_cluster(**group):
    return document("ray.io", "RayCluster", ray(replicas=2, **group))


ROLE = "training.kubeflow.org/job-role"
MPI_V1 = mpi_job({"replicas": 2})
MPI_V2 = MPI_V1 | {"apiVersion": "kubeflow.org/v2beta1"}
PARTITIONED = volcano_job({"replicas": 4, "partitionPolicy": {"totalPartitions": 2, "partitionSize": 2}})
TWO_ROLES = job_set(
    replicated_job("cpu", CPU_ONLY, 3) | {"groupName": "other"},
    replicated_job("a", TEMPLATE, 2, parallelism=2),
    replicated_job("b", TEMPLATE, completionMode="NonIndexed"),
)
# The leaders come before the workers, and `-` means that the pod lacks the label.
LABELS = {
    "pod-index": ([stateful_set(ordinals={"start": 5})], "apps.kubernetes.io/pod-index", "5 6"),
    "pod-name": ([stateful_set()], "statefulset.kubernetes.io/pod-name", "w-0 w-1"),
    "an Indexed Job": ([job(completionMode="Indexed")], COMPLETION, "0 1"),
    "another Job": ([job()], COMPLETION, "- -"),
    "job-index": ([TWO_ROLES], f"{JOB_SET}job-index", "0 0 1 1 0"),
    "job-global-index": ([TWO_ROLES], f"{JOB_SET}job-global-index", "3 3 4 4 5"),
    "job-group-index": ([TWO_ROLES], f"{JOB_SET}job-group-index", "0 0 1 1 2"),
    "a JobSet's job-name": ([TWO_ROLES], "job-name", "w-a-0 w-a-0 w-a-1 w-a-1 w-b-0"),
    "a JobSet's Jobs are Indexed by default": ([TWO_ROLES], COMPLETION, "0 1 0 1 -"),
    "TrainJob": ([TRAIN_JOB, training_runtime("node")], COMPLETION, "0 1 2"),
    "group-index": ([lws(size=3)], f"{LWS}group-index", "0 1 0 0 1 1"),
    "worker-index": ([lws(size=3)], f"{LWS}worker-index", "0 0 1 2 1 2"),
    "a group's pod-name": ([lws(size=2)], "statefulset.kubernetes.io/pod-name", "w-0 w-1 w-0-1 w-1-1"),
    "subgroups": ([subgroups(4)], f"{LWS}subgroup-index", "0 0 0 1 1 0 1 1"),
    "a leader that is extra": ([subgroups(5)], f"{LWS}subgroup-index", "0 0 0 0 1 1 0 0 1 1"),
    "a leader in no subgroup": (
        [subgroups(3, subGroupPolicyType="LeaderExcluded")],
        f"{LWS}subgroup-index",
        "- - 0 0 0 0",
    ),
    "Volcano": ([volcano_job({"replicas": 2})], "volcano.sh/task-index", "0 1"),
    "PyTorchJob": ([pytorch()], REPLICA, "0 0 1 2"),
    "MPIJob": ([mpi_job({"replicas": 2})], REPLICA, "- 0 1"),
    "a launcher that works": ([mpi_job({"replicas": 2}, runLauncherAsWorker=True)], REPLICA, "0 1 2"),
    "partition-id": ([PARTITIONED], "volcano.sh/partition-id", "0 0 1 1"),
    "a master": ([pytorch()], ROLE, "master - - -"),
    "a chief": ([kubeflow("TFJob", "tfReplicaSpecs", "Chief", "Worker")], ROLE, "master - -"),
    "the first worker leads": ([kubeflow("TFJob", "tfReplicaSpecs", "PS", "Worker")], ROLE, "- master -"),
    "no worker of Paddle leads": ([kubeflow("PaddleJob", "paddleReplicaSpecs", "Worker")], ROLE, "- -"),
    "Training Operator's MPI roles": ([MPI_V1], ROLE, "master - -"),
    "its replica types": ([MPI_V1], "training.kubeflow.org/replica-type", "launcher worker worker"),
    "MPI Operator's roles": ([MPI_V2], ROLE, "launcher worker worker"),
    "its launcher is a Job": ([MPI_V2], "job-name", "w-launcher - -"),
    "Ray's replicas": ([ray_cluster(numOfHosts=2)], "ray.io/worker-group-replica-index", "0 0 1 1"),
    "Ray's hosts": ([ray_cluster(numOfHosts=2)], "ray.io/replica-host-index", "0 1 0 1"),
    "replicas of one host": ([ray_cluster()], "ray.io/worker-group-replica-index", "0 1"),
    "one host has no index": ([ray_cluster()], "ray.io/replica-host-index", "- -"),
    "the labels of a Ray group": ([ray_cluster(labels={"tier": "a"})], "tier", "a a"),
}


@pytest.mark.parametrize(("documents", "label", "expected"), LABELS.values(), ids=LABELS)
def test_each_replica_has_its_own_labels(documents, label, expected):
    assert [pod.labels.get(label, "-") for pod in pods_of(*documents)] == expected.split()


def apart_within(label):
    term = {"topologyKey": ZONE, "labelSelector": {}, "matchLabelKeys": [label]}
    return with_spec(affinity={"podAntiAffinity": {REQUIRED: [term]}})


def test_replicas_are_one_shape_unless_their_own_selectors_set_them_apart():
    assert len({id(pod.needs) for pod in pods_of(stateful_set(100))}) == 1
    jobs = job_set(replicated_job("a", apart_within(f"{JOB_SET}job-key"), 2, parallelism=50))
    assert len({id(pod.needs) for pod in pods_of(jobs)}) == 2


def placed(result, field="zone"):
    """Return the names of the pods in each zone, or on each node if `field` is None."""
    found = {}
    for index, node in enumerate(json.loads(result.stdout)["nodes"]):
        names = (pod.partition("/w-")[2] for pod in node["pods"])
        found.setdefault(node[field] if field else index, []).extend(names)
    return sorted(" ".join(sorted(names)) for names in found.values())


def test_match_label_keys_keep_apart_only_the_pods_of_one_job(run):  # noqa: F811
    jobs = job_set(replicated_job("a", apart_within(f"{JOB_SET}job-key"), 2, parallelism=2))
    result = run([*pool_of(9), jobs])
    assert (result.exit_code, placed(result)) == (0, ["a-0 a-2", "a-1 a-3"])


def test_match_label_keys_keep_apart_only_the_hosts_of_one_ray_replica(run):  # noqa: F811
    cluster = ray_cluster(numOfHosts=2, template=apart_within("ray.io/worker-group-replica-name"))
    result = run([*pool_of(9), cluster])
    assert (result.exit_code, placed(result)) == (0, ["gpu-0 gpu-2", "gpu-1 gpu-3"])


def test_the_resources_of_a_train_job_are_laid_over_those_of_its_runtime():
    runtime = training_runtime("node")
    (entry,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    (container,) = entry["template"]["spec"]["template"]["spec"]["containers"]
    container["resources"] = {"limits": {"cpu": 30, "nvidia.com/gpu": 8}}
    needs = pods_of(TRAIN_JOB, runtime)[0].needs
    assert (needs.request("cpu"), needs.request("nvidia.com/gpu")) == (30_000, 1)


def test_an_initializer_of_a_train_job_is_one_job():
    runtime, entry = training_runtime("node"), replicated_job("model", TEMPLATE, 3)
    step = {"trainer.kubeflow.org/trainjob-ancestor-step": "model-initializer"}
    entry["template"]["metadata"] = {"labels": step}
    runtime["spec"]["template"]["spec"]["replicatedJobs"].insert(0, entry)
    assert [pod.labels[f"{JOB_SET}job-global-index"] for pod in pods_of(TRAIN_JOB, runtime)] == list("0111")


def test_another_workload_can_select_one_replica(run):  # noqa: F811
    term = {"topologyKey": ZONE, "labelSelector": {"matchLabels": {"apps.kubernetes.io/pod-index": "0"}}}
    other = job(parallelism=1, template=with_spec(affinity={"podAntiAffinity": {REQUIRED: [term]}}))
    result = run([*pool_of(9), stateful_set(1), other | {"metadata": {"name": "w-job"}}])
    assert placed(result) == ["0", "job-0"]


def exclusive_role(key):
    role = replicated_job("a", TEMPLATE, 2, parallelism=2)
    return role | {"template": annotated(role["template"], {EXCLUSIVE_JOBS: key})}


OWN_TERMS = {
    "podAffinity": {REQUIRED: [{"topologyKey": ZONE, "labelSelector": {}}]},
    "podAntiAffinity": {REQUIRED: [{"topologyKey": ZONE, "labelSelector": {"matchLabels": {"app": "db"}}}]},
}
BY_ZONE = {
    "groups": (annotated(lws(size=2), {EXCLUSIVE_GROUPS: ZONE}), ["leader-0 worker-0", "leader-1 worker-1"]),
    "leaders without GPUs": (
        annotated(lws(size=3, leaderTemplate=CPU_ONLY), {EXCLUSIVE_GROUPS: ZONE}),
        ["worker-0 worker-1", "worker-2 worker-3"],
    ),
    "a leader's own terms take the place of the annotation's": (
        annotated(lws(size=2, leaderTemplate=with_spec(affinity=OWN_TERMS)), {EXCLUSIVE_GROUPS: ZONE}),
        ["leader-0 leader-1 worker-0 worker-1"],
    ),
    "a JobSet": (job_set(annotations={EXCLUSIVE_JOBS: ZONE}), ["a-0 a-1", "a-2 a-3"]),
    "a JobSet's node-selector alone does not reach its Jobs": (
        job_set(exclusive_role(ZONE), annotations={f"alpha.{JOB_SET}node-selector": "true"}),
        ["a-0 a-1", "a-2 a-3"],
    ),
    "a replicated job overrides its JobSet": (
        job_set(exclusive_role(ZONE), annotations={EXCLUSIVE_JOBS: "example.com/rack"}),
        ["a-0 a-1", "a-2 a-3"],
    ),
}


@pytest.mark.parametrize(("body", "expected"), BY_ZONE.values(), ids=BY_ZONE)
def test_exclusive_zones(run, body, expected):  # noqa: F811
    result = run([*pool_of(9), body])
    assert (result.exit_code, placed(result)) == (0, expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (job_set(annotations={EXCLUSIVE_JOBS: HOST}), ["a-0 a-1", "a-2 a-3"]),
        (annotated(lws(size=2), {EXCLUSIVE_GROUPS: HOST}), ["leader-0 worker-0", "leader-1 worker-1"]),
        (
            annotated(subgroups(4), {f"{LWS}subgroup-exclusive-topology": HOST}),
            ["leader-0 worker-0", "leader-1 worker-3", "worker-1 worker-2", "worker-4 worker-5"],
        ),
    ],
    ids=["Jobs", "groups", "subgroups"],
)
def test_exclusive_hosts(run, body, expected):  # noqa: F811
    result = run([body], *ANYWHERE)
    assert (result.exit_code, placed(result, None), set(nodes(result))) == (0, expected, {"g5.12xlarge"})


def test_a_group_that_has_no_zone_left_is_unplaced(run):  # noqa: F811
    result = run([vendor_json(zones=["us-east-1a"]), pool_json(), BY_ZONE["groups"][0]])
    assert (result.exit_code, placed(result), len(unplaced(result))) == (1, ["leader-0 worker-0"], 2)
    assert "anti-affinity" in unplaced(result)[0]


@pytest.mark.parametrize(("priority", "zones"), [(0, 2), (7, 1)])
def test_a_job_keeps_out_those_of_its_priority_in_every_namespace(run, priority, zones):  # noqa: F811
    documents = [
        job_set(replicated_job("a", template), namespace=namespace, annotations={EXCLUSIVE_JOBS: ZONE})
        for namespace, template in (("one", TEMPLATE), ("two", with_spec(priority=priority)))
    ]
    assert len(set(nodes(run([*pool_of(9), *documents]), "zone"))) == zones


def rack_runtime():
    runtime = training_runtime("node")
    runtime["spec"]["template"] = annotated(runtime["spec"]["template"], {EXCLUSIVE_JOBS: "rack"})
    return runtime


@pytest.mark.parametrize(
    ("documents", "count", "reason"),
    [
        ([annotated(lws(), {EXCLUSIVE_GROUPS: "rack"})], 8, "exclusive topology is by rack"),
        ([job_set(annotations={EXCLUSIVE_JOBS: "rack"})], 4, "exclusive topology is by rack"),
        ([TRAIN_JOB, rack_runtime()], 3, "exclusive topology is by rack"),
        (
            [job_set(annotations={EXCLUSIVE_JOBS: ZONE, f"alpha.{JOB_SET}node-selector": "true"})],
            4,
            "labelled for its Job",
        ),
        (
            [
                job_set(
                    replicated_job("a", TEMPLATE, completionMode="NonIndexed"),
                    annotations={EXCLUSIVE_JOBS: HOST},
                )
            ],
            1,
            "no pods for a NonIndexed Job",
        ),
    ],
    ids=["LeaderWorkerSet", "JobSet", "TrainJob", "the node selector strategy", "no pod has index 0"],
)
def test_exclusive_placement_that_cannot_be_planned_buys_nothing(run, documents, count, reason):  # noqa: F811
    result = run(documents, *ANYWHERE)
    assert (result.exit_code, nodes(result)) == (1, [])
    assert [reason in found for found in unplaced(result)] == [True] * count


@pytest.mark.parametrize(("keys", "zones"), [([], 2), ([f"{LWS}group-key"], 1)])
def test_a_constraint_between_whole_jobs_is_planned(run, keys, zones):  # noqa: F811
    selector = {"matchLabels": {f"{LWS}worker-index": "0"}}
    term = {"topologyKey": ZONE, "labelSelector": selector, "matchLabelKeys": keys}
    leader = with_spec(affinity={"podAntiAffinity": {REQUIRED: [term]}})
    result = run([*pool_of(9), lws(size=2, leaderTemplate=leader)])
    assert (result.exit_code, len(placed(result))) == (0, zones)


def test_unknown_zones_give_one_warning_for_all_jobs(run):  # noqa: F811
    result = run([job_set(annotations={EXCLUSIVE_JOBS: ZONE})], *ANYWHERE)
    assert result.stderr.count("is not planned for") == 1
    assert "default/w-a-0: topology across zones" in result.stderr


def kserve_config(section):
    metadata = {"name": "inferenceservice-config", "namespace": "kserve"}
    data = {} if section is None else {"inferenceService": section}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def resources(**stated):
    return kserve_config(json.dumps({"resource": stated}))


CUSTOM = inference(containers=[{"resources": GPU}])
DEFAULTS = {
    "as KServe is installed": ([CUSTOM], 1, 2),
    "from the ConfigMap": ([CUSTOM, resources(cpuRequest="6", memoryRequest="20Gi")], 6, 20),
    "a default limit stands in for a request": ([CUSTOM, resources(cpuLimit="3")], 3, 0),
    "a ConfigMap that has none": ([CUSTOM, kserve_config(None)], 0, 0),
    "a request stays": ([inference(containers=[{"resources": GPU | {"requests": {"cpu": 4}}}])], 4, 2),
    "a limit is not the request": (
        [inference(containers=[{"resources": {"limits": GPU["limits"] | {"cpu": 4}}}])],
        1,
        2,
    ),
    "only the first container": ([inference(containers=[{"resources": GPU}, {"name": "proxy"}])], 1, 2),
    "a model has those of its runtime": ([inference(model={"resources": GPU})], 0, 0),
    "so has an older predictor": ([inference(triton={"resources": GPU})], 0, 0),
    "an explainer": ([CUSTOM | {"spec": {"explainer": {"art": {"resources": GPU}}}}], 1, 2),
}


@pytest.mark.parametrize(("documents", "cpus", "gibibytes"), DEFAULTS.values(), ids=DEFAULTS)
def test_the_default_resources_of_kserve(documents, cpus, gibibytes):
    (pod,) = pods_of(*documents)
    assert (pod.needs.request("cpu"), pod.needs.request("memory")) == (cpus * 1000, gibibytes * 2**30)


@pytest.mark.parametrize("section", ["{", "[]", 3])
def test_a_broken_kserve_config_is_a_clear_error(run, section):  # noqa: F811
    result = run([CUSTOM, kserve_config(section)], *ANYWHERE)
    assert result.exit_code == 2
    assert '"inferenceservice-config" must be a JSON object' in result.stderr
