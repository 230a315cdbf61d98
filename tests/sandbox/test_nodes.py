"""What a simulated Node shows at each stage of its boot."""

from datetime import timedelta

import pytest

from gpupool.sandbox.clock import WarpClock
from gpupool.sandbox.cloud import Boot, Cloud
from gpupool.sandbox.nodes import UNREGISTERED, new_node, status_change
from tests.e2e.kit.catalogue import TYPES

MINUTE = timedelta(minutes=1)


@pytest.mark.parametrize(
    ("boot", "taint", "ready", "units"),
    [
        pytest.param(Boot(), None, True, "4", id="a good boot"),
        pytest.param(Boot(units_per_gpu=4), None, True, "16", id="slices"),
        pytest.param(Boot(gpus=3), None, True, "3", id="a GPU is missing"),
        pytest.param(Boot(gpus_appear=4 * MINUTE), None, True, "4", id="a late plugin has come"),
        pytest.param(Boot(gpus_appear=8 * MINUTE), None, True, None, id="a late plugin has not come"),
        pytest.param(Boot(ready=None), None, False, None, id="never Ready"),
        pytest.param(Boot(), UNREGISTERED, False, None, id="Karpenter has not registered it"),
        pytest.param(Boot(), "node.kubernetes.io/unschedulable", True, "4", id="a cordon admits the plugin"),
        pytest.param(Boot(), "team", True, None, id="another taint keeps the plugin out"),
        pytest.param(Boot(plugin_tolerates_everything=True), "team", True, "4", id="unless it is tolerated"),
    ],
)
def test_a_node_after_five_minutes(boot, taint, ready, units):
    cloud = Cloud(TYPES, WarpClock(speed=0))
    cloud.boot = boot
    taints = [{"key": taint, "effect": "NoSchedule"}] if taint else []
    machine = cloud.launch(cloud.type("g5.12xlarge"), "us-east-1a", "spot", owner="test", taints=taints)
    change = status_change(
        machine, new_node(machine, "n", "v1.34.3", machine.started), machine.started + 5 * MINUTE
    )
    assert [condition["status"] for condition in change.get("conditions", [])] == ["True"] * ready
    assert change.get("allocatable", {}).get("nvidia.com/gpu") == units
