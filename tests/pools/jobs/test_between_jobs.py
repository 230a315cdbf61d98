"""A job's topology constraints count the pods of other jobs, and its own, before any of them is bound."""

from gpupool.api import labels
from tests.pools.jobs.kit import A, B, JobWorld
from tests.pools.simulation import HOUR, MINUTE

GROUP = "kueue.x-k8s.io/pod-group-name"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def by_zone(operator, name):
    selector = {"matchExpressions": [{"key": GROUP, "operator": operator, "values": [name]}]}
    return {REQUIRED: [{"topologyKey": labels.ZONE, "labelSelector": selector}]}


def with_own_zone(world, name, count=2):
    affinity = {"podAffinity": by_zone("In", name), "podAntiAffinity": by_zone("NotIn", name)}
    return world.gang(name, count, labels={GROUP: name}, affinity=affinity)


def test_gangs_that_each_need_a_zone_to_themselves_get_different_zones():
    world = with_own_zone(with_own_zone(JobWorld(), "a"), "b").run(HOUR)
    assert (sorted(world.zones()), len(world.ordered), len(world.running())) == ([A, A, B, B], 4, 4)


def test_nothing_is_bought_for_a_gang_that_has_no_zone_left():
    world = with_own_zone(JobWorld(zones=[A]), "a").run(MINUTE)
    assert world.running() == []
    with_own_zone(world, "b").run(HOUR)
    assert (len(world.ordered), len(world.running("a")), world.reasons()) == (2, 2, {"NoOfferFits"})


def test_a_gang_without_constraints_keeps_out_of_the_zone_of_one_that_repels_it():
    world = with_own_zone(JobWorld(), "a").run(MINUTE).gang("b", 2, labels={GROUP: "b"}).run(HOUR)
    assert (sorted(world.zones()), len(world.ordered), len(world.running())) == ([A, A, B, B], 4, 4)


def test_a_gang_whose_pods_repel_each_other_spans_zones():
    affinity = {"podAntiAffinity": by_zone("In", "a")}
    world = JobWorld().gang("a", 2, labels={GROUP: "a"}, affinity=affinity).run(HOUR)
    assert (sorted(world.zones()), len(world.running())) == ([A, B], 2)


def test_the_spare_room_of_another_job_is_no_place_for_a_gang_that_it_repels():
    world = JobWorld(preferences=[{"instanceTypes": ["four"]}])
    with_own_zone(with_own_zone(world, "a"), "b").run(MINUTE)
    assert (sorted(world.zones()), world.running()) == ([A, B], [])
