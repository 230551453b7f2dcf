PYTHON ?= python$(shell cat .python-version)
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.15
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)/oldest
NEWEST := $(VENV)/newest
# Each worker takes a contiguous block of tests, so a module's trained fixtures are built once.
PARALLEL := -n 2 --dist worksteal
PIP := $(BIN)/python -m pip --quiet

# Includes the directories, so that deleting a module also rebuilds the wheel.
SOURCES := $(shell find effectwrap -name __pycache__ -prune -o -print)

# ALE 0.11's vector envs share one autoreset mode, and the excluded test needs two.
OLDEST_TESTS := tests/sb3/test_detection.py tests/sb3/test_callback.py tests/wrappers/test_stacks.py \
	tests/wrappers/test_streams.py tests/envs/test_make.py tests/envs/test_worlds.py \
	tests/integrations/test_dependencies.py -k "not atari_vector_env_is_supported"

# $(call run_if_available,INTERPRETER,TARGET) makes TARGET, or says why it is skipped.
run_if_available = if $(1) -V; then $(MAKE) $(2); else echo "Skipped $(2), which needs $(1)."; fi

.PHONY: test test-fast test-oldest test-newest test-newest-if-available lint docs demo

# The static checks and the wheel's test each use one core, so they run concurrently.
test: $(VENV)/peers.installed
	$(MAKE) -j2 lint test-newest-if-available
	$(BIN)/pytest $(PARALLEL)
	@$(call run_if_available,$(OLDEST_PYTHON),test-oldest)

test-fast: $(VENV)/peers.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest $(PARALLEL) -m "not slow"

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest $(PARALLEL) $(OLDEST_TESTS)

# -I keeps the checkout off sys.path.
test-newest: $(NEWEST)/installed
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python -I tests/integrations/check_wheel.py

test-newest-if-available:
	+@$(call run_if_available,$(NEWEST_PYTHON),test-newest)

lint: $(VENV)/peers.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build

docs: $(VENV)/docs.installed
	$(BIN)/mkdocs build

demo: $(VENV)/plot.installed
	$(BIN)/python examples/demo.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# RLeXplore's pins conflict with Gymnasium 1, and CausalWorld's would compile an old pybullet.
# dm_control requires labmaze, which only Bazel builds. The extra "dev" lists what they import.
$(VENV)/peers.installed: $(VENV)/dev.installed
	$(PIP) install -c constraints.txt --no-deps rllte-core causal-world dm-control
	touch $@

# Without build isolation, the package is built by the setuptools in floors.txt.
$(OLDEST)/installed: pyproject.toml floors.txt | $(BIN)/python
	$(OLDEST_PYTHON) -m venv --clear --without-pip $(OLDEST)
	$(PIP) --python $(OLDEST) install -r floors.txt
	$(PIP) --python $(OLDEST) install -c floors.txt --no-build-isolation -e ".[griddly]"
	touch $@

$(NEWEST)/pyvenv.cfg: pyproject.toml constraints.txt
	$(NEWEST_PYTHON) -m venv --clear --without-pip $(NEWEST)

# The wheel is built from a copy, since setuptools would package stale modules from build/.
$(NEWEST)/installed: $(NEWEST)/pyvenv.cfg $(SOURCES) | $(BIN)/python
	rm -rf $(NEWEST)/source && mkdir $(NEWEST)/source
	cp -R pyproject.toml README.md LICENSE effectwrap $(NEWEST)/source
	$(PIP) wheel --no-deps --wheel-dir $(NEWEST)/source $(NEWEST)/source
	$(PIP) --python $(NEWEST) install --force-reinstall --no-deps $(NEWEST)/source/*.whl
	$(PIP) --python $(NEWEST) install -c constraints.txt $(NEWEST)/source/*.whl
	touch $@

# Installs the package with the extra that the target is named after.
$(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install -c constraints.txt -e ".[$*]"
	touch $@
