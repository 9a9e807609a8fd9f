PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
# Without --only-binary, a package that lacks a wheel compiles for minutes and then fails.
INSTALL := $(BIN)/python -m pip install --quiet --only-binary :all: -c constraints.txt

.venv/.installed: pyproject.toml constraints.txt .python-version
	@tools/create-environment $(PYTHON) .venv
	$(INSTALL) -e .
	touch $@

.venv/.with-%: .venv/.installed
	$(INSTALL) -e ".[$*]"
	touch $@

.PRECIOUS: .venv/.with-%
.PHONY: demo test test-cluster lint docs wheel generate bench accuracy

demo: .venv/.installed
	$(BIN)/wsi demo -o out/demo

test: .venv/.with-test
	$(BIN)/python -m compileall -q wsi
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Needs root, iproute2 and SeaweedFS's weed on the PATH.
test-cluster: .venv/.with-test
	tests/cluster/in-network $(BIN)/python -m pytest -m cluster tests/cluster

node_modules/.package-lock.json: package.json package-lock.json
	npm ci --no-audit --no-fund

# Needs Node.js 26.
lint: .venv/.with-lint .venv/.with-test .venv/.with-train node_modules/.package-lock.json
	npm run --silent lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The last line fails if a page loads a file from another host.
docs: .venv/.with-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/docs
	! grep -rE --include='*.html' '(src|<link [^>]*href)="(https?:)?//' build/docs

wheel:
	PYTHON=$(PYTHON) tests/check-wheel

generate: .venv/.installed
	$(BIN)/python -m tools.generate

.venv-peer/.installed: benchmarks/peer/requirements.txt
	@tools/create-environment $(PYTHON) .venv-peer
	.venv-peer/bin/pip install --quiet --no-deps histomicstk==1.4.0
	.venv-peer/bin/pip install --quiet -r $<
	touch $@

.venv-%/.installed: benchmarks/peer/%-requirements.txt
	@tools/create-environment $(PYTHON) $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

# The previous release, which runs on the current libraries.
.venv-peer/release: .venv/.installed .venv-peer/.installed
	$(INSTALL) --upgrade --target $@ --no-deps "git+file://$(CURDIR)@f6f53f8"

# Needs SeaweedFS's weed on the PATH.
bench: .venv/.with-test .venv-peer/release .venv-lazyslide/.installed .venv-normalization/.installed
	$(BIN)/python -m compileall -q wsi
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.small_runs
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.inference
	$(BIN)/python -m benchmarks.scale --full
	$(BIN)/python -m benchmarks.serial --full
	$(BIN)/python -m benchmarks.cohort
	$(BIN)/python -m benchmarks.object_store large
	$(BIN)/python -m benchmarks.cold_start nuclei mvd demo
	$(BIN)/python -m benchmarks.instances --large
	$(BIN)/python -m benchmarks.embeddings
	$(BIN)/python -m benchmarks.tissue
	$(BIN)/python -m benchmarks.normalization
	$(BIN)/python -m benchmarks.dataset
	$(BIN)/python -m benchmarks.distances
	$(BIN)/python -m benchmarks.viewer
	$(BIN)/python -m benchmarks.libraries
	$(BIN)/python -m benchmarks.reading speed commands profiles

# Needs PUMA in WSI_TRAINING_DATA.
accuracy: .venv/.with-test
	for topic in nuclei stains vessels quality compartments registration cores grades; do $(BIN)/python -m benchmarks.$$topic || exit; done
