"""Reads the pods of a LeaderWorkerSet."""

from collections.abc import Iterator
from functools import partial

from gpupool.api.fields import Json
from gpupool.manifests.exclusive import kept_apart, kept_together, places_itself
from gpupool.manifests.pod_labels import LWS, of_stateful_pod
from gpupool.manifests.pod_sets.base import Context, PodSet, count_in


def read_leader_worker_set(spec: Json, context: Context) -> Iterator[PodSet]:
    """Yield the leaders and the workers. A group's size includes its leader."""
    groups, group = count_in(spec, "replicas", 1), spec["leaderWorkerTemplate"]
    workers, policy = max(count_in(group, "size", 1) - 1, 0), group.get("subGroupPolicy") or {}
    subgroup_size, annotations = (
        count_in(policy, "subGroupSize", 0),
        context.metadata.get("annotations") or {},
    )
    leader = group.get("leaderTemplate") or group["workerTemplate"]
    leader_in_subgroup = policy.get("subGroupPolicyType") != "LeaderExcluded"

    def labels_of(group_index: int, worker_index: int) -> dict[str, str]:
        name = f"{context.name}-{group_index}"
        found = of_stateful_pod(*((name, worker_index) if worker_index else (context.name, group_index)))
        found[f"{LWS}group-index"], found[f"{LWS}worker-index"] = str(group_index), str(worker_index)
        found[f"{LWS}group-key"] = f"{context.namespace}/{name}"
        if subgroup_size and (worker_index or leader_in_subgroup):
            # If the workers alone fill the subgroups, the leader is an extra member of the first.
            extra = subgroup_size > 1 and workers % subgroup_size == 0
            subgroup = max(worker_index - extra, 0) // subgroup_size
            found[f"{LWS}subgroup-index"] = str(subgroup)
            found[f"{LWS}subgroup-key"] = f"{context.namespace}/{name}/{subgroup}"
        return found

    def exclusive(pods: PodSet, *, in_subgroups: bool) -> PodSet:
        """Add the affinities of the annotations. LeaderWorkerSet adds none to a pod that has its own."""
        template, keys = pods.template, []
        if key := annotations.get(f"{LWS}exclusive-topology"):
            template = kept_together(template, key, f"{LWS}group-key")
            if not places_itself(leader, key):
                template = kept_apart(template, key, f"{LWS}group-key")
            keys.append(key)
        key = annotations.get(f"{LWS}subgroup-exclusive-topology")
        if key and subgroup_size and in_subgroups and not places_itself(pods.template, key):
            template = kept_apart(
                kept_together(template, key, f"{LWS}subgroup-key"), key, f"{LWS}subgroup-key"
            )
            keys.append(key)
        return pods._replace(template=template, exclusive=tuple(keys))

    def of_worker(index: int) -> dict[str, str]:
        return labels_of(index // workers, index % workers + 1)

    leaders = PodSet("leader", leader, groups, partial(labels_of, worker_index=0))
    yield exclusive(leaders, in_subgroups=leader_in_subgroup)
    yield exclusive(PodSet("worker", group["workerTemplate"], groups * workers, of_worker), in_subgroups=True)
