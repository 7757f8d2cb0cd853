PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv

BIN := $(abspath $(VENV))/bin
export PATH := $(if $(VENV),$(BIN):)$(PATH)
SOURCES := $(shell find bindings cmake cupti_hooks guard -type f -not -name '*.pyc') CMakeLists.txt NOTICES.md pyproject.toml
BUILD := build/native
HEADERS := $(abspath build/cuda)
DEPENDENCIES := $(abspath build/sources)
WITH_PROGRESS := cmake/with_progress.sh
# `uv pip install` is faster, but does not read pip's settings, such as a mirror.
INSTALL ?= $(BIN)/python -m pip install

.PHONY: demo test sweeps bench bench-without-gpu cpp ptx install clean

demo: install
	@if python -c 'import sys; from _devguard.simulator.runtime import real_gpu_present as p; sys.exit(not p())'; \
	then echo 'Running on the GPU.'; else echo 'There is no GPU, so this runs on the simulated one.'; fi
	DEVGUARD_SIMULATE=auto LD_PRELOAD="$$(devguard lib)" python examples/broken_training.py
	DEVGUARD_SIMULATE=auto devguard fix examples/broken_training.py

test: install $(VENV)/.test-needs cpp build/sources/sarif
	$(BUILD)/tests/core/core_tests --gtest_brief=1
	python -m pytest -n auto --maxprocesses 8 --dist worksteal $$(.ci/sweeps --ignores)

# The slow tests that `make test` leaves out. Commit the .ci/swept that this writes.
sweeps:
	.ci/run tools build install_for_older_torch all_sweeps

# With `VENV=`, these two install nothing and measure the devguard of the python on PATH.
bench: $(if $(VENV),$(VENV)/.bench-needs)
	python benchmarks/footprint.py
	python benchmarks/overhead.py --seconds 12 --beside 'idle hooks' strict
	python benchmarks/overhead.py --varied --workers 2 --seconds 2 --beside strict
	python benchmarks/overhead.py add item --workers 3 --seconds 8
	python benchmarks/diagnostics.py --seconds 6
	python benchmarks/streams.py
	python benchmarks/overhead.py prefetched_step --workers 3 --after 3000 --beside
	python benchmarks/overhead.py prefetched_resnet50 --workers 2 --after 220 --beside
	python benchmarks/streams.py --memory 1000000
	python benchmarks/graphs.py
	python benchmarks/memory_peaks.py
	python benchmarks/savings.py
	python benchmarks/long_trace.py
	python benchmarks/ways_in.py

bench-without-gpu: $(if $(VENV),$(VENV)/.bench-needs)
	python benchmarks/ways_in.py
	python benchmarks/many_findings.py
	python benchmarks/dask_graph.py

install: $(VENV)/.installed

# The C++ tests, and the guard for C++ programs with its example. They share the package's core.
cpp: $(VENV)/.torch $(VENV)/.built
	cmake -Wno-deprecated -S . -B $(BUILD) -DDEVGUARD_TESTS=ON -DCMAKE_INSTALL_LIBDIR=lib \
	  -DDEVGUARD_LIBTORCH="$$(python -c 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)')"
	cmake --build $(BUILD) -j $$(nproc) --target core_tests devguard_libtorch mixed_devices
	cmake --install $(BUILD) --component standalone --prefix $(BUILD)/install

# The oldest NVRTC of CUDA 12, so that every driver for CUDA 12 or newer can load the result.
ptx: $(VENV)/.tools
	$(INSTALL) -q --upgrade --no-deps --target build/nvrtc nvidia-cuda-nvrtc-cu12==12.0.76
	LD_LIBRARY_PATH=build/nvrtc/nvidia/cuda_nvrtc/lib python guard/check_kernel/make_ptx.py libnvrtc.so.12 >build/kernel.ptx
	cmp -s build/kernel.ptx guard/check_kernel/kernel.ptx || cp build/kernel.ptx guard/check_kernel

# For its copy of the SARIF schema. Without it, one test is skipped.
build/sources/sarif:
	-sh cmake/fetch_source.sh $(abspath $@) https://github.com/microsoft/sarif-python-om main python-sarif-python-om

$(VENV)/.tools: requirements-build.txt
	@echo 'Setting up $(VENV).'
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) -q -r requirements-build.txt
	@# Apart from the environment, where they could clash with the versions that torch needs.
	@$(INSTALL) -q --upgrade --no-deps --target $(HEADERS) \
	  'nvidia-cuda-cupti>=13,<14' 'nvidia-cuda-runtime>=13,<14' 'nvidia-cuda-crt>=13,<14'
	@touch $@

$(VENV)/.torch: $(VENV)/.tools
	@echo 'Installing torch.'
	@$(WITH_PROGRESS) $(INSTALL) '$(TORCH)' numpy
	@touch $@

$(VENV)/.built: $(VENV)/.tools $(SOURCES)
	@echo 'Building devguard. The first time takes two or three minutes.'
	@rm -rf $(VENV)/wheel
	@$(WITH_PROGRESS) $(BIN)/python -m pip wheel -v --no-build-isolation --no-deps --wheel-dir $(VENV)/wheel \
	  --config-settings=build-dir=$(BUILD) \
	  --config-settings=cmake.define.DEVGUARD_SOURCES=$(DEPENDENCIES) \
	  --config-settings=cmake.define.CMAKE_INCLUDE_PATH=$(HEADERS)/nvidia/cu13/include .
	@touch $@

# The build needs no torch, so it runs while torch is downloaded and unpacked.
$(VENV)/.installed: $(VENV)/.tools $(SOURCES)
	@$(MAKE) --no-print-directory -j 2 $(VENV)/.torch $(VENV)/.built
	@$(INSTALL) -q --force-reinstall --no-deps $(VENV)/wheel/*.whl
	@$(INSTALL) -q $(VENV)/wheel/*.whl
	@$(BIN)/devguard build
	@touch $@

$(VENV)/.test-needs: requirements-dev.txt | $(VENV)/.torch
	$(INSTALL) -q -r requirements-dev.txt
	@touch $@

$(VENV)/.bench-needs: $(VENV)/.test-needs | install
	$(INSTALL) -q torchvision transformers
	@touch $@

include release/release.mk

clean:
	rm -rf build dist $(VENV)
