# docs/contributing.md describes these targets. Each installs what it needs.
PYTHON := .venv/bin/python
MINUTES ?= 20
FAULTS ?= 500
BENCH ?= $(filter-out _%,$(basename $(notdir $(shell grep -l __main__ tests/bench/*.py))))
export PATH := $(CURDIR)/.venv/bin:$(or $(CLUSTER_TOOLS),/var/tmp/cluster-tools)/bin:$(PATH)

# Integration tests mostly wait for leases and servers, so they get more workers than a small machine has cores.
WORKERS ?= 6
# The tests start hundreds of Python processes, and each would compile the source anew if no bytecode were kept.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(PYTHON) -m pytest --durations 10
# tests/conftest.py makes the groups and orders them.
BY_GROUP := --dist loadgroup --no-loadscope-reorder
SIDE_BY_SIDE := --no-print-directory --jobs --output-sync=target
# Even "make --dry-run" runs a recipe line that names the variable MAKE, and these lines start a cluster.
SUBMAKE := $(MAKE) --no-print-directory

.PHONY: help setup demo test check lint test-local test-cluster soak chaos bench clean
.PHONY: linters unit integration packaging e2e

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 15

setup: ## Install everything that the other targets need
	@hack/setup

demo: ## Start a cluster, run the quickstart, and kill the leader's node under traffic
	@hack/setup python cluster
	@IMAGES="tenure app" hack/with-cluster hack/cluster run $(PYTHON) -m hack.demo

test: ## Lint, and run every suite, end-to-end included
	@hack/setup
	@MEANWHILE="$(SUBMAKE) check packaging" hack/with-cluster $(SUBMAKE) e2e

check: ## Lint, and run the tests that need no cluster
	@hack/setup python lint tests
	@$(MAKE) $(SIDE_BY_SIDE) linters unit integration

lint: ## Run ruff, mypy, import-linter, shellcheck and actionlint
	@hack/setup python lint
	@$(MAKE) --no-print-directory linters

test-local: ## Run the tests that need no cluster
	@hack/setup python tests
	@$(MAKE) $(SIDE_BY_SIDE) unit integration

test-cluster: ## Run the end-to-end and packaging tests on a new cluster. CLUSTER_VERSION chooses Kubernetes.
	@hack/setup
	@MEANWHILE="$(SUBMAKE) packaging" hack/with-cluster $(SUBMAKE) e2e

# The parts of the targets above. They install nothing.
# Those that only compute run at a low priority, so that they do not delay the integration tests' timers.
linters:
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	nice $(PYTHON) -m mypy
	nice .venv/bin/lint-imports
	grep -rIlE '^#(!/usr/bin/env | shellcheck shell=)bash' hack .ci | xargs nice shellcheck -x
	actionlint .github/workflows/*.yaml

# At its priority a simulation may get almost no CPU until the integration tests have ended, so its limit outlasts them.
unit:
	nice -n 5 $(PYTEST) --timeout 1200 -n 2 $(BY_GROUP) tests/unit tests/simulation

integration:
	$(PYTEST) -n $(WORKERS) $(BY_GROUP) tests/integration

# These need the package index.
packaging:
	$(PYTEST) -n 2 --dist loadgroup tests/packaging

# On a cluster that is already up.
e2e:
	hack/cluster run $(PYTEST) -v tests/e2e -m "not disruptive" -n 3 --dist worksteal
	hack/cluster run $(PYTEST) -v tests/e2e -m disruptive

soak: ## Simulate with fresh seeds for MINUTES
	@hack/setup python
	$(PYTHON) -m tests.simulation --minutes $(MINUTES)

chaos: ## Check the promises under FAULTS random faults, or under PROFILE=load for MINUTES. SEED fixes the plan.
	@hack/setup
	@hack/with-cluster hack/cluster run $(PYTHON) -m tests.chaos $(if $(SEED),--seed $(SEED)) \
	  $(if $(PROFILE),--profile $(PROFILE) --minutes $(MINUTES),--faults $(FAULTS))

# A benchmark that imports the end-to-end support gets a cluster, and the others a quiet machine.
ON_CLUSTER = $(foreach name,$(BENCH),$(if $(shell grep -l tests.e2e tests/bench/$(name).py),$(name)))
each = for name in $(1); do echo "==> Benchmark $$name"; $(PYTHON) -m tests.bench.$$name || exit; done
bench: ## Run the benchmarks named in BENCH, by default all, and write the results to out/
	@hack/setup
	@$(call each,$(filter-out $(ON_CLUSTER),$(BENCH)))
	@$(if $(strip $(ON_CLUSTER)),IMAGES="tenure app servers peers" hack/with-cluster hack/cluster run sh -c '$(call each,$(ON_CLUSTER))')

clean: ## Remove the venv, caches and results
	rm -rf .venv out build dist .*_cache .hypothesis
