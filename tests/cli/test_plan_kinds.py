"""`plan` counts the GPU pods of training and serving workloads, and fails on any that it cannot count."""

import json
from collections import Counter

import pytest

from gpupool.manifests.load import Manifest
from gpupool.manifests.workloads import expand
from tests.cli.test_plan import ANYWHERE, run  # noqa: F401
from tests.planner.kit import pod_json

GPU = {"limits": {"nvidia.com/gpu": 1}}
TEMPLATE, CPU_ONLY = {"spec": pod_json()["spec"]}, {"spec": pod_json(gpus=0)["spec"]}


def document(api_group, kind, spec, name="w", **metadata):
    return {
        "apiVersion": f"{api_group}/v1",
        "kind": kind,
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


def replicated_job(name, template, replicas=None, **job):
    return {"name": name, "replicas": replicas, "template": {"spec": {"template": template, **job}}}


def ray(**group):
    return {
        "headGroupSpec": {"template": CPU_ONLY},
        "workerGroupSpecs": [{"groupName": "gpu", "template": TEMPLATE, **group}],
    }


def lws(**group):
    spec = {"replicas": 2, "leaderWorkerTemplate": {"size": 4, "workerTemplate": TEMPLATE, **group}}
    return document("leaderworkerset.x-k8s.io", "LeaderWorkerSet", spec)


def pytorch(metadata=None, **spec):
    roles = {"Master": {"template": TEMPLATE}, "Worker": {"replicas": 3, "template": TEMPLATE}}
    return document("kubeflow.org", "PyTorchJob", {"pytorchReplicaSpecs": roles, **spec}, **metadata or {})


def inference(**predictor):
    return document("serving.kserve.io", "InferenceService", {"predictor": predictor})


def training_runtime(trainer, *others, **policy):
    container = {"spec": {"containers": [{"name": "node"}]}}
    jobs = [replicated_job(name, container) for name in (trainer, *others)]
    jobs[0]["template"]["metadata"] = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    spec = {"mlPolicy": policy, "template": {"spec": {"replicatedJobs": jobs}}}
    return document("trainer.kubeflow.org", "ClusterTrainingRuntime", spec, "torch")


def mpi_job(worker, **spec):
    roles = {"Launcher": {"template": TEMPLATE}, "Worker": {"template": TEMPLATE, **worker}}
    return document("kubeflow.org", "MPIJob", {"mpiReplicaSpecs": roles, **spec})


def ended_ray_job(**spec):
    job = document("ray.io", "RayJob", {"rayClusterSpec": ray(replicas=1), **spec})
    return job | {"status": {"jobDeploymentStatus": "Complete"}}


RUNTIME = training_runtime("node")
TRAIN_JOB = document(
    "trainer.kubeflow.org",
    "TrainJob",
    {"runtimeRef": {"name": "torch"}, "trainer": {"numNodes": 3, "resourcesPerNode": GPU}},
    namespace="ml",
)
REQUEST = document(
    "autoscaling.x-k8s.io",
    "ProvisioningRequest",
    {"podSets": [{"count": 4, "podTemplateRef": {"name": "t"}}]},
)
POD_TEMPLATE = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "t"}, "template": TEMPLATE}
SERVING_RUNTIME = document(
    "serving.kserve.io",
    "ServingRuntime",
    {"containers": [{"name": "kserve-container", "resources": GPU}]},
    "vllm",
)
STOP = {"serving.kserve.io/stop": "true"}
OWNED = {"ownerReferences": [{"kind": "LeaderWorkerSet", "name": "w"}]}

COUNTED = {
    "LeaderWorkerSet": ([lws()], {"w-leader": 2, "w-worker": 6}),
    "a leader without GPUs": ([lws(leaderTemplate=CPU_ONLY)], {"w-worker": 6}),
    "what it owns is not counted again": (
        [
            lws(),
            document("apps", "StatefulSet", {"template": TEMPLATE}, **OWNED),
            document("x.io", "Workload", TEMPLATE, **OWNED),
        ],
        {"w-leader": 2, "w-worker": 6},
    ),
    "JobSet": (
        [
            document(
                "jobset.x-k8s.io",
                "JobSet",
                {"replicatedJobs": [replicated_job("a", TEMPLATE, 2, parallelism=3)]},
            )
        ],
        {"w-a": 6},
    ),
    "RayCluster": (
        [document("ray.io", "RayCluster", ray(replicas=5, maxReplicas=2, numOfHosts=2))],
        {"w-gpu": 4},
    ),
    "RayJob": ([document("ray.io", "RayJob", {"rayClusterSpec": ray(minReplicas=3)})], {"w-gpu": 3}),
    "RayService": ([document("ray.io", "RayService", {"rayClusterConfig": ray(replicas=1)})], {"w-gpu": 1}),
    "Volcano": (
        [
            document(
                "batch.volcano.sh", "Job", {"tasks": [{"name": "a", "replicas": 2, "template": TEMPLATE}]}
            )
        ],
        {"w-a": 2},
    ),
    "a Volcano Job that has ended": (
        [
            document("batch.volcano.sh", "Job", {"tasks": [{"replicas": 2, "template": TEMPLATE}]})
            | {"status": {"state": {"phase": "Completed"}}}
        ],
        {},
    ),
    "PyTorchJob": ([pytorch()], {"w-master": 1, "w-worker": 3}),
    "suspended": ([pytorch(runPolicy={"suspend": True})], {}),
    "suspended for Kueue": (
        [pytorch({"labels": {"kueue.x-k8s.io/queue-name": "q"}}, runPolicy={"suspend": True})],
        {"w-master": 1, "w-worker": 3},
    ),
    "TrainJob": ([TRAIN_JOB, RUNTIME], {"w-node": 3}),
    "an MPI launcher that is a node": (
        [TRAIN_JOB, training_runtime("launcher", "node", mpi={"runLauncherAsNode": True})],
        {"w-launcher": 1, "w-node": 2},
    ),
    "an MPI launcher that is not a node gets resourcesPerNode alone": (
        [TRAIN_JOB, training_runtime("launcher", "node", mpi={})],
        {"w-launcher": 1},
    ),
    "an MPIJob's launcher adds to its workers": (
        [mpi_job({"replicas": 2}, runLauncherAsWorker=True)],
        {"w-launcher": 1, "w-worker": 2},
    ),
    "an MPIJob has no workers by default": ([mpi_job({})], {"w-launcher": 1}),
    "a RayJob's cluster outlives it": ([ended_ray_job()], {"w-gpu": 1}),
    "a RayJob that has shut down": ([ended_ray_job(shutdownAfterJobFinishes=True)], {}),
    "a RayJob that needs no submitter": (
        [ended_ray_job(submissionMode="HTTPMode", submitterPodTemplate=TEMPLATE)],
        {"w-gpu": 1},
    ),
    "RayCronJob": (
        [document("ray.io", "RayCronJob", {"jobTemplate": {"rayClusterSpec": ray(replicas=2)}})],
        {"w-gpu": 2},
    ),
    "a stopped InferenceService": (
        [inference(model={"resources": GPU}) | {"metadata": {"name": "w", "annotations": STOP}}],
        {},
    ),
    "an InferenceService's canary": (
        [
            document(
                "serving.kserve.io",
                "InferenceService",
                {
                    "predictor": {"minReplicas": 5, "model": {"resources": GPU}},
                    "canary": [
                        {"trafficPercent": 30, "predictor": {"name": "v2", "model": {"image": "new"}}}
                    ],
                },
            )
        ],
        {"w-predictor": 5, "w-v2": 2},
    ),
    "InferenceService": ([inference(minReplicas=2, model={"resources": GPU})], {"w-predictor": 2}),
    "an older predictor that scales to zero": (
        [inference(minReplicas=0, triton={"resources": GPU})],
        {"w-predictor": 1},
    ),
    "GPUs from a ServingRuntime": (
        [inference(model={"runtime": "vllm"}), SERVING_RUNTIME],
        {"w-predictor": 1},
    ),
    "ProvisioningRequest": ([REQUEST, POD_TEMPLATE], {"w-t": 4}),
    "limits that are no requests": (
        [
            document("karpenter.sh", "NodePool", GPU),
            document("v1", "ResourceQuota", {"hard": {"requests.nvidia.com/gpu": 8}}),
            document("apps", "DaemonSet", {"template": CPU_ONLY}),
            document("x.io", "Notebook", {"template": CPU_ONLY}),
        ],
        {},
    ),
}


@pytest.mark.parametrize(("documents", "expected"), COUNTED.values(), ids=COUNTED)
def test_the_pods_of_each_kind(run, documents, expected):  # noqa: F811
    result = run(documents, *ANYWHERE)
    pods = [pod for node in json.loads(result.stdout)["nodes"] for pod in node["pods"]]
    assert Counter(pod.partition("/")[2].rpartition("-")[0] for pod in pods) == expected
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("manifest", "subject", "reason"),
    [
        (
            document("kubeflow.org", "Notebook", {"template": TEMPLATE}),
            "Notebook default/w",
            "cannot tell its pods",
        ),
        (
            document("argoproj.io", "Workflow", {"templates": [{"container": {"resources": GPU}}]}),
            "Workflow default/w",
            "requests GPUs",
        ),
        (TRAIN_JOB, "TrainJob ml/w", 'ClusterTrainingRuntime "torch" is not in the files'),
        (REQUEST, "ProvisioningRequest default/w", 'PodTemplate "t" is not in the files'),
        (
            inference(model={"resources": GPU}, workerSpec={"tensorParallelSize": 2}),
            "InferenceService default/w",
            "workerSpec",
        ),
    ],
)
def test_an_object_whose_gpus_are_left_out_fails_the_plan(run, manifest, subject, reason):  # noqa: F811
    result = run([manifest, pod_json()], *ANYWHERE)
    (unplaced,) = json.loads(result.stdout)["unplaced"]
    assert (result.exit_code, unplaced["pod"]) == (1, subject)
    assert reason in unplaced["reason"]


def test_a_broken_workload_is_a_clear_error(run):  # noqa: F811
    result = run([document("ray.io", "RayCluster", ray(replicas="2"))], *ANYWHERE)
    assert result.exit_code == 2
    assert 'RayCluster "w": replicas must be a whole number' in result.stderr


def only_pod(*documents):
    (pod,) = expand([Manifest("test", body) for body in documents], ()).pods
    return pod


def test_a_predictor_inherits_the_pod_of_its_serving_runtime():
    runtime = {
        "nodeSelector": {"a": "runtime", "b": "runtime"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "containers": [
            {"name": "proxy", "resources": {"requests": {"cpu": 1}}},
            {"name": "kserve-container", "resources": GPU | {"requests": {"cpu": 8}}},
        ],
    }
    service = inference(
        model={"runtime": "vllm", "resources": {"requests": {"cpu": 2}}}, nodeSelector={"b": "own"}
    )
    service["metadata"] |= {
        "labels": {"app": "llm"},
        "annotations": {"serving.kserve.io/gke-accelerator": "l4"},
    }
    pod = only_pod(service, SERVING_RUNTIME | {"spec": runtime})
    assert dict(pod.needs.requests) == {"cpu": 3000, "nvidia.com/gpu": 1, "pods": 1}
    assert list(map(str, *pod.needs.node_terms)) == [
        "a=runtime",
        "b=own",
        "cloud.google.com/gke-accelerator=l4",
    ]
    assert [toleration.key for toleration in pod.needs.tolerations] == ["nvidia.com/gpu"]
    assert pod.labels == {"app": "llm", "serving.kserve.io/inferenceservice": "w"}


def test_a_ray_head_has_the_containers_that_kuberay_adds():
    head = {"spec": {"containers": [{"resources": GPU}]}}
    cluster = {"headGroupSpec": {"template": head}, "enableInTreeAutoscaling": True}
    pod = only_pod(document("ray.io", "RayJob", {"rayClusterSpec": cluster, "submissionMode": "SidecarMode"}))
    assert (pod.needs.request("cpu"), pod.needs.request("memory")) == (1000, 712 * 2**20)


def volcano_job(task=None, **spec):
    tasks = [{"name": "worker", "replicas": 8, "template": TEMPLATE, **(task or {})}]
    return document("batch.volcano.sh", "Job", {"tasks": tasks, **spec})


def first_pod(body):
    return expand([Manifest("test", body)], ()).pods[0]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            document("batch", "Job", {"template": TEMPLATE}),
            {"job-name": "w", "batch.kubernetes.io/job-name": "w"},
        ),
        (document("batch", "Job", {"template": TEMPLATE, "manualSelector": True}), {"job-name": None}),
        (
            document("jobset.x-k8s.io", "JobSet", {"replicatedJobs": [replicated_job("a", TEMPLATE)]}),
            {
                "jobset.sigs.k8s.io/jobset-name": "w",
                "jobset.sigs.k8s.io/replicatedjob-name": "a",
                "job-name": "w-a-0",
            },
        ),
        (lws(), {"leaderworkerset.sigs.k8s.io/name": "w"}),
        (pytorch(), {"training.kubeflow.org/job-name": "w", "training.kubeflow.org/replica-type": "master"}),
        (volcano_job(), {"volcano.sh/job-name": "w", "volcano.sh/task-spec": "worker"}),
        (document("ray.io", "RayCluster", ray(replicas=1)), {"ray.io/cluster": "w", "ray.io/group": "gpu"}),
    ],
)
def test_pods_have_the_labels_that_their_controller_adds(body, expected):
    assert {key: first_pod(body).labels.get(key) for key in expected} == expected


def test_two_deployments_have_different_template_hashes():
    pods = (first_pod(document("apps", "Deployment", {"template": TEMPLATE}, name)) for name in "ab")
    assert len({pod.labels["pod-template-hash"] for pod in pods}) == 2


def test_the_pods_of_a_volcano_job_mount_its_claims():
    job = volcano_job(volumes=[{"mountPath": "/data", "volumeClaimName": "data"}])
    assert first_pod(job).volume_claims == ("data",)


def test_the_claim_that_volcano_creates_for_a_job_has_its_storage_class():
    job = volcano_job(volumes=[{"mountPath": "/data", "volumeClaim": {"storageClassName": "zonal"}}])
    found = expand([Manifest("test", job)], ())
    (name,) = found.pods[0].volume_claims
    assert found.volume_claims[f"default/{name}"].storage_class == "zonal"


def test_the_partitions_of_a_volcano_task_give_its_minimum():
    policy = {"totalPartitions": 4, "partitionSize": 2, "minPartitions": 3}
    found = expand([Manifest("test", volcano_job({"partitionPolicy": policy}))], ())
    assert found.job_objects.group_of(found.pods[0].gang).minimum == 6
