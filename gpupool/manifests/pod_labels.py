"""Works out the labels that a workload's controller adds to its pods.

Spreads and affinities often select by them. Where the real value is a hash or a UID, it is one that no other
template, job or group has.
"""

from gpupool.manifests.load import Manifest

LWS = "leaderworkerset.sigs.k8s.io/"
JOB_SET = "jobset.sigs.k8s.io/"
KUBEFLOW = "training.kubeflow.org/"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_JOB_NAMES = ("job-name", "batch.kubernetes.io/job-name")
_JOB_UIDS = ("controller-uid", "batch.kubernetes.io/controller-uid")


def controller_labels(manifest: Manifest, role: str, priority: int) -> dict[str, str]:
    """Return the labels that all pods of this role in the workload get besides those of their template."""
    name, spec = manifest.name, manifest.body.get("spec") or {}
    unique = f"{manifest.kind}/{manifest.namespace}/{name}/{role}"
    found: dict[str, str] = {}
    match manifest.group, manifest.kind:
        case "apps", "Deployment":
            found = {"pod-template-hash": unique}
        case "apps", "StatefulSet":
            found = {"controller-revision-hash": unique}
        case "batch", "Job" if not spec.get("manualSelector"):
            found = of_job(name, unique)
        case "batch", "CronJob":
            found = of_job(unique, unique)
        case ("jobset.x-k8s.io", "JobSet") | ("trainer.kubeflow.org", "TrainJob"):
            found = {
                f"{JOB_SET}jobset-name": name,
                f"{JOB_SET}replicatedjob-name": role,
                f"{JOB_SET}priority": str(priority),
            }
        case "leaderworkerset.x-k8s.io", _:
            found = {f"{LWS}name": name}
        case "batch.volcano.sh", _:
            found = {"volcano.sh/job-name": name, "volcano.sh/task-spec": role}
        case "kubeflow.org", "MPIJob" if manifest.body["apiVersion"] != "kubeflow.org/v1":  # MPI Operator's.
            found = {f"{KUBEFLOW}job-name": name, f"{KUBEFLOW}job-role": role}
            if role == "launcher":
                found |= of_job(f"{name}-launcher", unique)
        case "kubeflow.org", _:
            found = {f"{KUBEFLOW}job-name": name, f"{KUBEFLOW}replica-type": role}
            if role == "launcher":
                found[f"{KUBEFLOW}job-role"] = "master"
        case "ray.io", kind if role != "submitter":
            found = {
                "ray.io/cluster": name if kind == "RayCluster" else f"{kind}/{name}",
                "ray.io/node-type": "head" if role == "head" else "worker",
                "ray.io/group": "headgroup" if role == "head" else role,
            }
    return found


def of_stateful_pod(stateful_set: str, ordinal: int) -> dict[str, str]:
    """Return the labels that identify one pod of a StatefulSet."""
    return {
        "statefulset.kubernetes.io/pod-name": f"{stateful_set}-{ordinal}",
        "apps.kubernetes.io/pod-index": str(ordinal),
    }


def of_job(name: str, uid: str) -> dict[str, str]:
    """Return the labels that all pods of one Job have."""
    return dict.fromkeys(_JOB_NAMES, name) | dict.fromkeys(_JOB_UIDS, uid)
