# Every target sets up what it needs. Python packages go into .venv; the local cluster's downloads and builds are
# cached in ~/.cache/oarlock.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
WITH_CONTROL_PLANE := tests/controllers tests/kube tests/localcluster
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Without bytecode each process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += --no-print-directory
.PHONY: demo test test-controllers test-training test-units lint generate setup cluster-cache

demo: .venv/.cli
	$(BIN)/oarlock cluster prepare --model $(MODEL)
	$(BIN)/oarlock demo $(ARGS)

# Most tests spend their time waiting, so three runs go side by side. The cluster with nodes has the machine to itself.
# The tests freeze nodes and look inside their network, which takes the namespaces driver.
test: export OARLOCK_CLUSTER_DRIVER = namespaces
test: setup
	@$(MAKE) lint
	@echo "Running tests/ ..." >&2
	@$(MAKE) --jobs=3 --output-sync --keep-going test-controllers test-training test-units
	$(BIN)/pytest e2e $(ARGS)

test-controllers: .venv/.dev
	$(BIN)/pytest $(WITH_CONTROL_PLANE) $(ARGS)

test-training: .venv/.dev
	$(BIN)/pytest tests/training $(ARGS)

test-units: .venv/.dev
	$(BIN)/pytest tests $(addprefix --ignore=,$(WITH_CONTROL_PLANE) tests/training) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

generate: .venv/.dev
	$(BIN)/python -m tools.generate

bench-%: .venv/.dev
	@$(BIN)/python -m e2e.bench.$(subst -,_,$*) $(ARGS)

setup: .venv/.cli
	@$(MAKE) --jobs=2 cluster-cache .venv/.dev

cluster-cache: .venv/.cli
	$(BIN)/oarlock cluster prepare --model $(MODEL)

.venv/.dev: .venv/.cli
	@echo "Installing torch, Ray and the test tools into .venv ..." >&2
	@$(INSTALL) '.[dev]' >&2
	@touch $@

.venv/.cli: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Oarlock into .venv ..." >&2
	@$(INSTALL) '.[cli]' >&2
	@touch $@

$(BIN)/pip:
	@sh .ci/system-packages $(PYTHON) >&2
	@$(PYTHON) -m venv .venv
