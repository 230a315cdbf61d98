# Every target sets up what it needs: only Python 3.11+, make and git must be there.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
export UV_NATIVE_TLS := 1

.PHONY: faults figures help demo test test-long test-real test-image test-newest fuzz lint generate lock

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 18

$(READY): pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements/dev.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --editable .
	$(BIN)/python -m compileall -q gpupool
	touch $@

demo: $(READY) ## Show the main job on a local control plane
	$(BIN)/gpupool demo

test: $(READY) ## Run the test suite
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not long"

test-long: $(READY) ## Run the slow tests on the control plane: the demo, upgrades, kills, restores and a short fault run
	$(BIN)/pytest -m long tests/sandbox tests/compat tests/e2e

test-real: $(READY) ## Build the real Karpenter and Kueue, and run gpupool against them
	$(BIN)/python -m tests.real

# The build trusts the certificates that this machine trusts, for a package mirror's sake.
export ENGINE ?= podman
export IMAGE ?= localhost/gpupool:test
BUILD_OPTIONS := $(if $(BASE),--build-arg BASE=$(BASE)) \
	$(if $(filter podman,$(ENGINE)),--network=host --volume=/etc/ssl/certs/ca-certificates.crt:/etc/ssl/certs/ca-certificates.crt:ro)

test-image: $(READY) ## Build the image, on BASE if given, and run it as the chart would
	$(ENGINE) build $(BUILD_OPTIONS) --tag $(IMAGE) .
	$(BIN)/pytest tests/image

test-newest: $(READY) ## Build the newest Kubernetes, and run the control plane's tests on it
	$(BIN)/python -m tests.newest

fuzz: $(READY) ## Run the property tests on many fresh examples
	HYPOTHESIS_PROFILE=fuzz $(BIN)/pytest -m hypothesis --timeout 900

lint: $(READY) ## Check style, types and import contracts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(READY) ## Run the controller under 2,000 faults, and show that each check can fail
	$(BIN)/python -m tests.e2e.faults long
	$(BIN)/python -m tests.e2e.faults sabotaged

BENCHMARKS := karpenter many_pools fleet_scale prices bulk_file plan_optimality plan_topology plan_scheduler plan_scale pool_week pool_steering cloud_calls claims scale ledger limits fleet_view
TABLES := $(wildcard ../shared/data/prices/tables/*.csv)
figure-pool_week figure-pool_steering: ARGS = $(TABLES:%=--prices %)
figure-plan_optimality figure-plan_topology figure-plan_scale: ARGS = $(if $(TABLES),--prices $(TABLES))

figures: $(BENCHMARKS:%=figure-%) ## Run every benchmark; figure-NAME runs one
	$(BIN)/python -m benchmarks.scale 5000

figure-%: $(READY)
	$(BIN)/python -m benchmarks.$* $(ARGS)

generate: $(READY) ## Rewrite the files that are generated from the resource types
	$(BIN)/python -m scripts.generate

lock: $(READY) ## Pin the dependencies of pyproject.toml
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --extra all pyproject.toml -o requirements/runtime.txt
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --extra all --group dev pyproject.toml \
		-c requirements/runtime.txt -o requirements/dev.txt
