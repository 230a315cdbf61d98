"""Reads the pods of the jobs of Kubeflow's Training Operator and MPI Operator."""

from collections.abc import Iterator

from gpupool.api.fields import Json
from gpupool.manifests.pod_sets.base import Context, PodSet, Reader, count_in, numbered


def kubeflow_reader(field: str, default_workers: int = 1) -> Reader:
    """Return a reader for a job of Kubeflow's Training Operator, which lists its roles in this field."""

    def read(spec: Json, context: Context) -> Iterator[PodSet]:
        for role, replica in spec[field].items():
            worker = role.lower() == "worker"
            replicas = count_in(replica, "replicas", default_workers if worker else 1)
            # An MPIJob's launcher has an index only if it is also a worker, and then it has the first.
            launcher_works = bool(spec.get("runLauncherAsWorker"))
            index = numbered("training.kubeflow.org/replica-index", int(worker and launcher_works))
            has_index = role.lower() != "launcher" or launcher_works
            yield PodSet(role.lower(), replica["template"], replicas, index if has_index else None)

    return read
