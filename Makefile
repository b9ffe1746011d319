# Everything is built and installed under build/. docs/contributing.md describes the targets.
PYTHON ?= python3
JOBS ?= $(shell nproc)
UNITY ?= ON
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

DEV := $(CURDIR)/build/venv-dev
# The tools are installed without bytecode. Unless the first import keeps what it compiles, every
# process compiles PyTorch anew.
IN_DEV := PATH="$(DEV)/bin:$$PATH" PYTHONPATH="$(CURDIR)/python" PYTHONDONTWRITEBYTECODE= \
          CMAKE_GENERATOR=Ninja
CXX_FILES = $(shell git ls-files '*.h' '*.hpp' '*.c' '*.cpp' '*.cu' '*.cuh')

.PHONY: run test test-native test-python test-asan test-tsan test-neon test-clang test-package \
        test-oldest test-nemo test-peers lint format docs tools tools-oldest release build-asan \
        build-tsan build-neon build-clang gpu-check wheel test-wheel clean

RUN_PACKAGES := g++ python3-venv python3-dev
TEST_PACKAGES := $(RUN_PACKAGES) git libgtest-dev

run:
	.ci/packages $(RUN_PACKAGES)
	$(PYTHON) -m venv build/venv-run
	build/venv-run/bin/pip install . --config-settings=cmake.define.TRANSDUCT_CUDA=OFF
	build/venv-run/bin/transduct info
	build/venv-run/bin/transduct bench libri8 --no-torch

tools: $(DEV)/installed

$(DEV)/installed: requirements-dev.txt
	.ci/packages $(TEST_PACKAGES)
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet uv==0.13.15
	$(DEV)/bin/uv pip install --quiet --python $(DEV) --cache-dir build/uv -r requirements-dev.txt
	touch $@

release: $(DEV)/installed
	$(IN_DEV) cmake --preset release -DTRANSDUCT_UNITY=$(UNITY) -DTRANSDUCT_PYTHON=ON \
	    -DPython_EXECUTABLE=$(DEV)/bin/python
	$(IN_DEV) cmake --build --preset release

test: test-native test-python

test-native: release
	$(IN_DEV) ctest --preset release --parallel $(JOBS)

test-python: release
	$(IN_DEV) pytest -q

build-asan build-tsan build-neon build-clang: build-%: $(DEV)/installed
	$(IN_DEV) cmake --preset $* -DTRANSDUCT_UNITY=$(UNITY)
	$(IN_DEV) cmake --build --preset $*

test-asan test-tsan test-neon test-clang: test-%: build-%
	$(IN_DEV) ctest --preset $* --parallel $(JOBS)

# Apart from the development tools, which take minutes to download.
PACKAGING := $(CURDIR)/build/venv-packaging
export UV_CACHE_DIR ?= $(CURDIR)/build/uv
WITH_PACKAGING := PATH="$(PACKAGING)/bin:$$PATH"

$(PACKAGING)/installed: requirements-packaging.txt
	.ci/packages $(RUN_PACKAGES) git
	$(PYTHON) -m venv $(PACKAGING)
	$(PACKAGING)/bin/pip install --quiet -r requirements-packaging.txt
	touch $@

wheel: $(PACKAGING)/installed
	$(WITH_PACKAGING) .ci/wheel $(ARGS)

test-wheel: $(PACKAGING)/installed
	$(WITH_PACKAGING) tests/package/wheel.sh $(ARGS)

test-package: $(PACKAGING)/installed
	$(WITH_PACKAGING) PYTHON=$(PYTHON) tests/package/git.sh $(ARGS)

# Each of these has its own PyTorch, and runs the extension that `release` builds.
OLDEST ?= $(CURDIR)/build/venv-oldest
NEMO ?= $(CURDIR)/build/venv-nemo

define install_environment
$(DEV)/bin/uv venv --quiet --allow-existing --python $(DEV)/bin/python $(@D)
$(DEV)/bin/uv pip install --quiet --python $(@D) --cache-dir build/uv -r $<
endef

$(OLDEST)/installed: requirements-oldest.txt | $(DEV)/installed
	$(install_environment)
	touch $@

$(NEMO)/installed: requirements-nemo.txt | $(DEV)/installed
	$(install_environment)
	touch $@

$(NEMO)/peers-installed: requirements-peers.txt .ci/peers.py $(NEMO)/installed
	$(install_environment)
	PATH="$(NEMO)/bin:$$PATH" python .ci/peers.py
	touch $@

tools-oldest: $(OLDEST)/installed

OLDEST_TORCH_TESTS := torch training_stack scheduled_scalars joint_alignment backend_interface \
                      private_names
OLDEST_TESTS ?= tests/python/compatibility tests/python/k2 \
                $(OLDEST_TORCH_TESTS:%=tests/python/torch/test_%.py) \
                tests/python/torch/test_distributed.py::test_backend

test-oldest: release $(OLDEST)/installed
	$(IN_DEV) $(OLDEST)/bin/python -m pytest -q $(OLDEST_TESTS)

test-nemo: release $(NEMO)/installed
	$(IN_DEV) $(NEMO)/bin/python -m pytest -q tests/nemo

test-peers: release $(NEMO)/peers-installed
	$(IN_DEV) $(NEMO)/bin/python -m pytest -q -m peer tests/python/k2 tests/python/docs

gpu-check:
	$(PYTHON) tests/gpu_check $(if $(LOGS),--logs "$(LOGS)") $(if $(PART),--part $(PART)) $(ARGS) $(ONLY)

.PHONY: test-cute
test: test-cute
test-cute: $(DEV)/installed
	$(IN_DEV) tests/emulator/cute/check.sh

lint: $(DEV)/installed
	.ci/packages libmimalloc-dev libopenmpi-dev openmpi-bin
	$(IN_DEV) clang-format --dry-run -Werror $(CXX_FILES)
	$(IN_DEV) ruff check
	$(IN_DEV) ruff format --check
	$(IN_DEV) mypy
	$(IN_DEV) cmake --preset release -B build/lint -DTRANSDUCT_PYTHON=ON -DTRANSDUCT_BENCHMARKS=ON \
	    -DPython_EXECUTABLE=$(DEV)/bin/python
	$(IN_DEV) python .ci/tidy.py build/lint --jobs $(JOBS)

format: $(DEV)/installed
	$(IN_DEV) clang-format -i $(CXX_FILES)
	$(IN_DEV) ruff format

docs: release
	$(IN_DEV) python -m nanobind.stubgen -q -m transduct._core -p python/bindings/stub_patterns.txt
	$(IN_DEV) python docs/api/generate.py

clean:
	rm -rf build dist python/transduct/*.so
