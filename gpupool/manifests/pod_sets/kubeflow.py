"""Reads the pods of the jobs of Kubeflow's Training Operator and MPI Operator."""

from collections.abc import Iterator
from functools import partial

from gpupool.api.fields import Json
from gpupool.manifests.pod_labels import KUBEFLOW
from gpupool.manifests.pod_sets.base import Context, PodSet, Reader, count_in, numbered

_REPLICA_INDEX = f"{KUBEFLOW}replica-index"
_MASTER_ROLES = ("master", "chief")


def kubeflow_reader(field: str, *, worker_can_lead: bool) -> Reader:
    """Return a reader for a job of Kubeflow's Training Operator, which lists its roles in this field.

    With `worker_can_lead`, the first worker is the master of a job that has no role for that.
    """

    def read(spec: Json, context: Context) -> Iterator[PodSet]:
        roles = {role.lower(): replica for role, replica in spec[field].items()}
        worker_leads = worker_can_lead and roles.keys().isdisjoint(_MASTER_ROLES)
        for role, replica in roles.items():
            replicas = count_in(replica, "replicas", 1)
            masters = replicas if role in _MASTER_ROLES else int(worker_leads and role == "worker")
            yield PodSet(role, replica["template"], replicas, partial(_replica_labels, masters))

    return read


def _replica_labels(masters: int, index: int) -> dict[str, str]:
    """Return the labels of one replica of a role, whose first `masters` replicas are the job's masters."""
    return {_REPLICA_INDEX: str(index)} | ({f"{KUBEFLOW}job-role": "master"} if index < masters else {})


def read_mpi_job(spec: Json, context: Context) -> Iterator[PodSet]:
    """Yield the launcher and the workers. A launcher has an index, the first, only if it is also a worker."""
    launcher_works = bool(spec.get("runLauncherAsWorker"))
    for role, replica in spec["mpiReplicaSpecs"].items():
        worker = role.lower() == "worker"
        index = numbered(_REPLICA_INDEX, int(worker and launcher_works)) if worker or launcher_works else None
        yield PodSet(role.lower(), replica["template"], count_in(replica, "replicas", int(not worker)), index)
