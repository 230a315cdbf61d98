"""Helm and kustomize against the real API server."""

import asyncio
import json
import re
from datetime import timedelta

import pytest
import yaml

from gpupool.api.claim import GPUNodeClaim
from gpupool.api.crds import crds
from gpupool.api.labels import CLUSTER_ID
from gpupool.api.meta import Kind
from gpupool.api.pool import GPUPool
from gpupool.api.vendor import GPUVendor
from gpupool.kube.client import Client
from gpupool.kube.errors import Forbidden
from gpupool.kube.kinds import CRD, NAMESPACE, POD, SECRET
from gpupool.sandbox.karpenter.providers import AWS
from scripts.chart import render
from tests.conftest import ROOT
from tests.deploy.test_chart import EVERYTHING
from tests.e2e.kit import manifests
from tests.e2e.kit.guides import follow, shell
from tests.e2e.kit.install import as_deployed
from tests.e2e.kit.waiting import until
from tests.guides import lines_of

DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
CRD_NAMES = [crd["metadata"]["name"] for crd in crds()]
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
HERE = {"namespace": "gpupool"}
UPGRADING = "guides/upgrade-and-uninstall"


@pytest.fixture
async def bare(site, world):
    """The world, with no trace of gpupool."""

    async def no_crds():
        return not [name for name in CRD_NAMES if await world.client.get(CRD, name)]

    await site.uninstall()
    await world.karpenter.set_node_class(AWS, "gpu")
    await asyncio.gather(*(world.client.delete(CRD, name) for name in CRD_NAMES))
    await until(no_crds)
    await world.client.create(NAMESPACE, {"metadata": {"name": "gpupool", "labels": RESTRICTED}})
    yield world
    await world.client.patch(NAMESPACE, "kube-system", {"metadata": {"annotations": None}})


def write_values(world, gpus):
    """Write values with a pool of this many GPUs, whose taint keeps the chart's pods off its nodes."""
    pool = {
        "preferences": [{"vendor": "aws", "instanceTypes": ["g5.xlarge"]}],
        "capacity": {"min": {"gpus": gpus}},
        "template": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]},
    }
    values = {"vendors": {"aws": manifests.vendor()["spec"]}, "pools": {"pool": pool}}
    (world.directory / "values.yaml").write_text(json.dumps(values | {"rbac": {"directVendors": False}}))


async def start_as_deployed(world):
    """Start a controller with the token and the arguments of the installed Deployment."""
    install = await as_deployed(world.client, await world.client.get(DEPLOYMENT, "gpupool", **HERE))
    kubeconfig = world.control_plane.kubeconfig_for(install.token)
    return await world.start(*install.arguments, f"--kubeconfig={kubeconfig}")


async def ready(world, count):
    """Wait for this many Ready claims. The world's caches are slow to notice that the CRDs are back."""

    async def check():
        claims = await world.client.list(GPUNodeClaim.KIND)
        return [claim["status"]["phase"] for claim in claims] == ["Ready"] * count

    await world.until(check, 60)


async def uids(client):
    kinds = (GPUVendor.KIND, GPUPool.KIND, GPUNodeClaim.KIND, CRD)
    found = [stored["metadata"] for kind in kinds for stored in await client.list(kind, only_metadata=True)]
    return {meta["uid"] for meta in found if "deletionTimestamp" not in meta}


async def remove_everything(world):
    """Follow the guide's steps, with time passing while each waits."""
    for line in lines_of(UPGRADING, "Remove everything"):
        if line.startswith("helm"):
            await world.controller.stop()
        step = asyncio.create_task(shell(world, line))
        await world.until(step.done, step=timedelta(seconds=2))
        await step


@pytest.mark.guide("install", "guides/upgrade-and-uninstall")
@pytest.mark.guide("guides/back-up-and-restore#Restore into a rebuilt cluster")
@pytest.mark.long
async def test_every_node_outlasts_upgrades_and_a_reinstall_and_the_removal_steps_release_it(bare):
    world, client = bare, bare.client
    install, check = lines_of("install", "3. Install and check")
    upgrade, check_again = lines_of(UPGRADING, "Upgrade")
    write_values(world, gpus=2)
    await shell(world, install)
    await start_as_deployed(world)
    await ready(world, 2)
    assert "failed: 0" in await shell(world, check)
    await until(lambda: client.list(POD, **HERE))  # Pod Security has admitted them.
    before = await uids(client)

    await shell(world, upgrade)
    assert "failed: 0" in await shell(world, check_again)
    current = (await client.get(CRD, "gpupools.gpupool.io"))["spec"]["versions"]
    older = [version | {"additionalPrinterColumns": []} for version in current]
    await client.patch(CRD, "gpupools.gpupool.io", {"spec": {"versions": older}})
    await shell(world, f"{upgrade} --force-conflicts --set pools.pool.idleTimeout=7m")
    assert (await client.get(CRD, "gpupools.gpupool.io"))["spec"]["versions"] == current
    assert (await client.get(GPUPool.KIND, "pool"))["spec"]["idleTimeout"] == "7m"

    await world.controller.stop()
    await follow(world, lines_of(UPGRADING, "Uninstall and keep the nodes"))
    assert await client.get(DEPLOYMENT, "gpupool", **HERE) is None
    assert await uids(client) == before

    write_values(world, gpus=3)
    await shell(world, install)
    await start_as_deployed(world)
    await client.create(GPUNodeClaim.KIND, manifests.claim("alone"))
    await ready(world, 4)
    assert await uids(client) > before
    assert len(world.cloud.live()) == len(world.cloud.ledger) == len(world.nodes()) == 4
    await world.event("alone")
    assert "gpunodeclaim/alone" in await shell(world, lines_of("guides/troubleshooting")[-1])

    await remove_everything(world)
    assert (world.fleet(), await client.get(CRD, "gpupools.gpupool.io")) == ([], None)

    await follow(world, lines_of("install", "Install without Helm"))
    await follow(world, lines_of("guides/back-up-and-restore", "Restore into a rebuilt cluster"))
    pod = (await client.get(DEPLOYMENT, "gpupool", **HERE))["spec"]["template"]
    assert pod["spec"]["containers"][0]["image"] == "example.invalid/gpupool:0.1.0"
    assert "kubectl.kubernetes.io/restartedAt" in pod["metadata"]["annotations"]
    annotations = (await client.get(NAMESPACE, "kube-system"))["metadata"]["annotations"]
    assert annotations == {CLUSTER_ID: "OLD_ID"}


async def test_the_pod_is_restricted_and_the_api_server_takes_every_object(world):
    await world.client.create(NAMESPACE, {"metadata": {"name": "strict", "labels": RESTRICTED}})
    objects = [
        manifest
        for manifest in render(EVERYTHING | {"crds": {"enabled": False}})
        if "coreos" not in manifest["apiVersion"]
    ]
    await world.kubectl("apply", "--dry-run=server", "-f", "-", input=yaml.safe_dump_all(objects))
    pod = next(manifest for manifest in objects if manifest["kind"] == "Deployment")["spec"]["template"]
    await world.client.create(POD, pod | {"metadata": {"name": "ours"}}, namespace="strict")
    del pod["spec"]["securityContext"]
    with pytest.raises(Forbidden, match="restricted"):
        await world.client.create(POD, pod | {"metadata": {"name": "lax"}}, namespace="strict")


async def test_kustomize_gives_the_same_install_with_the_crds_apart(world):
    def kinds(text):
        return sorted(manifest["kind"] for manifest in yaml.load_all(text, yaml.CSafeLoader))

    base, controller = ROOT / "config" / "crds", ROOT / "config" / "controller"
    assert kinds(await world.kubectl("kustomize", base)) == [CRD.name] * len(CRD_NAMES)
    chart = [manifest["kind"] for manifest in render({"crds": {"enabled": False}})]
    assert kinds(await world.kubectl("kustomize", controller)) == sorted([*chart, "Namespace"])
    for directory in (base, controller):  # The CRDs are there already, under another field manager.
        await world.kubectl("apply", "--dry-run=server", "--server-side", "-k", directory)


async def test_the_controller_s_token_reads_secrets_only_in_its_own_namespace(client, site):
    for namespace in ("gpupool", "default"):
        await client.create(SECRET, {"metadata": {"name": "trial"}}, namespace=namespace)
    async with Client.connect(site.control_plane.kubeconfig_for(site.install.token)) as controller:
        assert await controller.get(SECRET, "trial", namespace="gpupool")
        with pytest.raises(Forbidden):
            await controller.get(SECRET, "trial", namespace="default")
        for namespace in (None, "default", "gpupool"):
            with pytest.raises(Forbidden):
                await controller.list(SECRET, namespace=namespace)


async def test_the_values_of_the_install_page_buy_a_node_on_each_cloud(world):
    page = (ROOT / "docs" / "install.md").read_text()
    blocks = [yaml.safe_load(block) for block in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)]
    await world.start()
    for values in (block for block in blocks if "kind" not in block):
        for manifest in await asyncio.to_thread(render, values | {"crds": {"enabled": False}}):
            if manifest["apiVersion"].startswith("gpupool.io/"):
                await world.create(manifest)
    (pod,) = (block for block in blocks if block.get("kind") == "Pod")
    for pool in world.pools.all():
        spec = pod["spec"] | {"nodeSelector": {"gpupool.io/pool": pool.name}}
        await world.create(manifests.manifest("v1", "Pod", pool.name, spec, namespace="default"))
    await world.until(lambda: len(world.running()) == 3)
    assert sorted(machine.type.cloud for machine in world.cloud.live()) == ["aws", "azure", "gcp"]
