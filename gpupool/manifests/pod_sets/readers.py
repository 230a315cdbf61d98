"""Says which function reads each kind of workload."""

from collections.abc import Mapping

from gpupool.manifests.pod_sets.base import Reader
from gpupool.manifests.pod_sets.job_set import read_job_set, read_train_job
from gpupool.manifests.pod_sets.kserve import read_inference_service
from gpupool.manifests.pod_sets.kubeflow import kubeflow_reader, read_mpi_job
from gpupool.manifests.pod_sets.kubernetes import (
    read_cron_job,
    read_job,
    read_provisioning_request,
    read_replicated,
    read_stateful_set,
)
from gpupool.manifests.pod_sets.leader_worker_set import read_leader_worker_set
from gpupool.manifests.pod_sets.ray import read_ray_cluster, read_ray_cron_job, read_ray_job, read_ray_service
from gpupool.manifests.pod_sets.volcano import read_volcano_job

READERS: Mapping[tuple[str, str], Reader] = {  # By API group and kind.
    ("", "ReplicationController"): read_replicated,
    ("apps", "Deployment"): read_replicated,
    ("apps", "ReplicaSet"): read_replicated,
    ("apps", "StatefulSet"): read_stateful_set,
    ("batch", "Job"): read_job,
    ("batch", "CronJob"): read_cron_job,
    ("jobset.x-k8s.io", "JobSet"): read_job_set,
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): read_leader_worker_set,
    ("ray.io", "RayCluster"): read_ray_cluster,
    ("ray.io", "RayJob"): read_ray_job,
    ("ray.io", "RayCronJob"): read_ray_cron_job,
    ("ray.io", "RayService"): read_ray_service,
    ("batch.volcano.sh", "Job"): read_volcano_job,
    ("kubeflow.org", "PyTorchJob"): kubeflow_reader("pytorchReplicaSpecs", worker_can_lead=True),
    ("kubeflow.org", "TFJob"): kubeflow_reader("tfReplicaSpecs", worker_can_lead=True),
    ("kubeflow.org", "MPIJob"): read_mpi_job,
    ("kubeflow.org", "XGBoostJob"): kubeflow_reader("xgbReplicaSpecs", worker_can_lead=False),
    ("kubeflow.org", "PaddleJob"): kubeflow_reader("paddleReplicaSpecs", worker_can_lead=False),
    ("kubeflow.org", "JAXJob"): kubeflow_reader("jaxReplicaSpecs", worker_can_lead=True),
    ("trainer.kubeflow.org", "TrainJob"): read_train_job,
    ("serving.kserve.io", "InferenceService"): read_inference_service,
    ("autoscaling.x-k8s.io", "ProvisioningRequest"): read_provisioning_request,
}
