"""The state of a world in a page of text, for the message of a failed wait."""

_MAX_ENTRIES = 20


def describe(world, most=_MAX_ENTRIES):
    """Return the last `most` entries of each section."""
    sections = {
        "vendors": [f"{vendor.name}: {_conditions(vendor)}" for vendor in world.vendors.all()],
        "pools": [f"{pool.name}: {_conditions(pool)}" for pool in world.pools.all()],
        "claims": [_claim(claim) for claim in world.claims.all()],
        "NodeClaims": [_node_claim(raw) for raw in world.node_claims.all()],
        "machines": [repr(machine) for machine in world.cloud.ledger],
        "nodes": [_node(node) for node in world.nodes()],
        "pods": [f"{pod.key} {pod.phase} on {pod.node_name}" for pod in world.all_pods.all()],
        "events": [_event(event) for event in world.events(source=None)],
        "refused by RBAC": sorted({f"{call.verb} {call.resource}" for call in world.proxy.refused}),
        "last writes": [
            f"{call.verb} {call.resource} {call.name or ''}: {call.status}" for call in world.proxy.writes()
        ],
        "controller log": [
            line for controller in world.controllers for line in controller.log().splitlines()
        ],
    }
    lines = [f"The world at {world.clock.now():%F %T}:"]
    for title, entries in sections.items():
        if entries:
            lines += [f"{title} ({len(entries)}):", *(f"  {entry}" for entry in entries[-most:])]
    return "\n".join(lines)


def _conditions(resource):
    return "; ".join(
        f"{condition.type}={condition.status} {condition.reason} {condition.message}".strip()
        for condition in resource.status.conditions
    )


def _claim(claim):
    ready = claim.condition("Ready")
    why = f"{ready.reason} {ready.message}" if ready else ""
    return f"{claim.name} {claim.spec.instance_type} {claim.spec.capacity_type} {claim.phase} {why}"


def _node_claim(raw):
    conditions = " ".join(
        f"{condition['type']}={condition['reason']}"
        for condition in raw.get("status", {}).get("conditions", ())
    )
    return f"{raw['metadata']['name']} {'deleting ' * ('deletionTimestamp' in raw['metadata'])}{conditions}"


def _node(node):
    taints = [taint.key for taint in node.taints]
    return f"{node.name} ready={node.ready} cordoned={node.unschedulable} {taints} {node.allocatable}"


def _event(raw):
    return f"{raw['involvedObject'].get('name')} {raw.get('reason')}: {raw.get('message', '')[:250]}"
