"""Everything public in the release is still there. What to expect is read from the release itself."""

import asyncio
import json
import re

import pytest
import yaml

from tests.cli.sheet import SHEET
from tests.compat.compare import key_paths, output_facts, tightenings
from tests.compat.release import WORKING_TREE
from tests.e2e.pools.kit import runs
from tests.fuzz.documents import INPUTS
from tests.pricing.sources.fake_clouds import FakeClouds
from tests.pricing.sources.replies import retail

ROUTES = ["/api/v1/cheapest", "/api/v1/offers", "/api/v1/openapi.json", "/metrics", "/healthz", "/readyz"]


def in_both_formats(*lines):
    return [[*line, "-o", output] for line in lines for output in ("json", "csv")]


def test_commands_options_output_and_python_names(release, tmp_path, monkeypatch):
    monkeypatch.delenv("GPUPOOL_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "prices.csv").write_text(SHEET)
    prices = f"--prices={tmp_path / 'prices.csv'}"
    for name in ("plan", "report"):
        (tmp_path / name).write_text(json.dumps(INPUTS[name]))
    surfaces = []
    with FakeClouds() as clouds:
        clouds.data["prices"] = [retail("NC4as_T4_v3", 1)]
        lines = in_both_formats(
            ["cheapest", prices],
            ["offers", prices],
            ["prices", "status", prices],
            ["prices", "refresh", "--anonymous", "--cloud=azure", "--region=eastus", *clouds.options()],
            *([name, "-f", tmp_path / name, prices] for name in ("plan", "report")),
        )
        for version in (release, WORKING_TREE):
            monkeypatch.setenv("GPUPOOL_CACHE_DIR", str(tmp_path / f"cache-{len(surfaces)}"))
            surfaces.append(version.surface([*lines, ["prices", "export", prices, "-"]]))
    old, new = surfaces
    assert "gpupool run --log-level reads GPUPOOL_LOG_LEVEL" in old["commands"]
    assert set(old["commands"]) - set(new["commands"]) == set()
    assert set(old["python"]) - set(new["python"]) == set()
    assert output_facts(old) - output_facts(new) == set()


async def served_facts(controller):
    """Return a line for each route, JSON key, query parameter, metric and label that a controller serves."""
    replies = {route: await controller.get(route) for route in ROUTES}
    facts = {f"{route} answers {status}" for route, (status, _) in replies.items()}
    for route in ROUTES[:2]:
        facts |= key_paths(json.loads(replies[route][1]), route)
    for route, methods in json.loads(replies["/api/v1/openapi.json"][1])["paths"].items():
        facts |= {f"{route}?{parameter['name']}" for parameter in methods["get"].get("parameters", ())}
    scrape = await controller.scrape()
    facts |= set(re.findall(r"^# TYPE (gpupool_.*)", scrape.text, re.MULTILINE))
    ours = (sample for sample in scrape.samples if sample.name.startswith("gpupool_"))
    return facts | {f"{sample.name} has {label}" for sample in ours for label in sample.labels}


@pytest.mark.long
async def test_routes_metrics_labels_and_the_output_of_cluster_commands(release, world):
    prices = f"--prices={world.write_prices()}"
    cluster = f"--kubeconfig={world.control_plane.kubeconfig}"
    lines = in_both_formats(
        ["cost", cluster],
        ["doctor", cluster, prices],
        ["explain", "pool/pool", cluster, prices],
        ["orphans", cluster, prices, "--anonymous"],
    )
    await world.vendor(budget={"perHour": "50"})
    await world.pool(budget={"perHour": "20", "perMonth": "1000"})
    facts = []
    for count, version in enumerate((release, WORKING_TREE), start=1):
        controller = await version.start_controller(world, "--offline", prices)
        await world.pods(1, f"app{count}")  # Each version launches a node, so it has launches to report.
        await runs(world, count)
        await world.until(lambda: all(claim.phase == "Ready" for claim in world.claims.all()))
        surface = await asyncio.to_thread(version.surface, lines)
        node = next(node for node in world.nodes() if node.name == world.running(f"app{count}")[0].node_name)
        labels = {"gpupool.io/claim", "gpupool.io/pool", "gpupool.io/gpu-model"} & node.labels.keys()
        facts.append(output_facts(surface) | await served_facts(controller) | labels)
        await controller.stop()
    assert {"gpupool_node_info has zone", "/readyz answers 200", "gpupool.io/pool"} <= facts[0]
    assert facts[0] - facts[1] == set()


def documented_metrics(version):
    [page] = (version.root / "docs").rglob("metrics.md")  # The page has moved since the release.
    rows = re.findall(r"^\| `(gpupool_\w+)` \|([^|]*)\|", page.read_text(), re.M)
    return {(name, label) for name, labels in rows for label in ["", *re.findall(r"\w+", labels)]}


def test_documented_metrics(release):
    """Covers the metrics that only a fault or a reservation brings out."""
    assert ("gpupool_resting_offers", "reason") in documented_metrics(release)
    assert documented_metrics(release) - documented_metrics(WORKING_TREE) == set()


def read_both(release, path):
    return [
        yaml.load((version.root / path).read_text(), yaml.CSafeLoader) for version in (release, WORKING_TREE)
    ]


@pytest.mark.parametrize("plural", ["gpuvendors", "gpunodeclaims", "gpupools"])
def test_resource_fields(release, plural):
    old, new = (crd["spec"] for crd in read_both(release, f"config/crds/{plural}.yaml"))
    assert (new["group"], new["scope"]) == (old["group"], old["scope"])
    assert all(new["names"][key] == name for key, name in old["names"].items())
    served = {version["name"]: version["schema"] for version in new["versions"] if version["served"]}
    for version in old["versions"]:
        before, after = version["schema"]["openAPIV3Schema"], served[version["name"]]["openAPIV3Schema"]
        assert list(tightenings(before, after)) == []


def test_chart_values(release):
    old, new = read_both(release, "charts/gpupool/values.yaml")
    assert key_paths(old) - key_paths(new) == set()
    assert list(tightenings(*read_both(release, "charts/gpupool/values.schema.json"))) == []


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        pytest.param({"properties": {"a": {}}}, {}, True, id="a field is removed"),
        pytest.param({}, {"properties": {"a": {"maximum": 1}}}, False, id="a field is added"),
        pytest.param({}, {"required": ["a"]}, True, id="a field becomes required"),
        pytest.param({"items": {"maximum": 2}}, {"items": {"maximum": 1}}, True, id="a bound is lowered"),
        pytest.param({"maximum": 1}, {"maximum": 2}, False, id="a bound is raised"),
        pytest.param({"enum": ["a", "b"]}, {"enum": ["a"]}, True, id="a choice is removed"),
        pytest.param({"enum": ["a"]}, {"enum": ["a", "b"]}, False, id="a choice is added"),
        pytest.param({"default": 1}, {"default": 2}, True, id="a default changes"),
        pytest.param({}, {"x-kubernetes-validations": [{"rule": "self.a"}]}, True, id="a rule is added"),
    ],
)
def test_what_counts_as_a_tighter_schema(old, new, breaks):
    assert bool(list(tightenings(old, new))) == breaks
