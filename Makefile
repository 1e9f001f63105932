PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Extra arguments for pytest or a benchmark, such as ARGS="-k resume".
ARGS ?=
DIST ?= dist
BENCHMARKS ?= cpu_135m smolvlm model_families ragged bitwise agent_tail agent_prefixes overhead scaling million_rows distillation
PLUGINS ?= $(dir $(wildcard plugins/*/pyproject.toml))
# The tests of the sglang plugin run against this release, in an environment of its own.
SGLANG ?= 0.5.21
WITH_SGLANG = MILES_SGLANG_PYTHON=$(CURDIR)/.venv-sglang-$(1)
# Tests that share a server or ranks are in one xdist_group.
SIDE_BY_SIDE = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup
# Without bytecode, each process that imports torch or SGLang compiles it anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install programs sglang quickstart test test-all acceptance lint docs site dist benchmark gpu

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml requirements-dev.txt $(wildcard plugins/*/pyproject.toml)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^torch==' requirements-dev.txt)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

programs:
	.ci/install-programs

sglang: .venv-sglang-$(SGLANG)/installed

.venv-sglang-%/installed: plugins/sglang/cpu/sglang-%.txt plugins/sglang/cpu/common.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $<
	touch $@

# Apart from the rest, since megatron-core takes Triton for a sign of GPUs.
.venv-triton/installed: | install
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) triton==3.6.0
	touch $@

quickstart: install
	$(BIN)/miles train quickstart

test: install
	$(SIDE_BY_SIDE) $(ARGS)

test-all: programs install sglang .venv-triton/installed
	$(call WITH_SGLANG,$(SGLANG)) $(SIDE_BY_SIDE) -m "integration and not acceptance" $(ARGS)

acceptance: programs install sglang .venv-sglang-1.0.1/installed
	$(call WITH_SGLANG,$(SGLANG)) $(BIN)/pytest -m acceptance -o faulthandler_timeout=0 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/generate.py

site: install
	$(BIN)/mkdocs build

dist: install
	rm -f $(DIST)/miles_*.whl
	$(BIN)/pip wheel --quiet --no-deps --no-index --no-build-isolation --wheel-dir $(DIST) . $(abspath $(PLUGINS))

benchmark: install
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py $(ARGS) || exit; done

gpu: install
	$(BIN)/python benchmarks/gpu.py $(ARGS)
