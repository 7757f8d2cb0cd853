# The portable wheel, and the tests of each release of torch. The Makefile includes this.
RELEASES ?= $(shell $(PYTHON) -c 'import runpy; \
  print(*runpy.run_path("bindings/python/_devguard/torch_versions.py")["RELEASES"])')
WHEEL_LIMIT := 15000000

TOOLS := $(abspath build/release/tools)
TOOLCHAIN := $(abspath build/release/toolchain)
COMPILER := $(TOOLCHAIN)/compiler/bin/x86_64-conda-linux-gnu
STAGE := $(abspath build/release/stage)
PART_SOURCES := $(wildcard $(addsuffix /*,$(addprefix guard/,abi compat torch simulator))) \
  bindings/python/_devguard/config/compiler.py release/prebuild.py

.PHONY: wheel test-releases

# The wheel is built from the sdist, which shows that the sdist is whole. torch brings its own two
# libraries, so auditwheel must not copy them in.
wheel:
	@$(MAKE) --no-print-directory -j $$(nproc) $(RELEASES:%=build/release/torch-%/.built)
	rm -rf $(STAGE)
	mkdir -p $(STAGE)/prebuilt $(STAGE)/licenses/pytorch $(STAGE)/licenses/libstdc++ dist
	cp $(RELEASES:%=build/release/torch-%/*.so) $(STAGE)/prebuilt
	cp build/release/torch-$(lastword $(RELEASES))/torch/LICENSE $(STAGE)/licenses/pytorch
	cp $(TOOLCHAIN)/compiler/share/licenses/libstdc++/* $(STAGE)/licenses/libstdc++
	$(PYTHON) -m venv $(STAGE)/venv
	$(STAGE)/venv/bin/pip install -q build
	CC=$(COMPILER)-gcc CXX=$(COMPILER)-g++ CXXFLAGS=-ffile-prefix-map=$(DEPENDENCIES)/= \
	  $(WITH_PROGRESS) $(STAGE)/venv/bin/python -m build --outdir $(STAGE)/built \
	  -Ccmake.define.DEVGUARD_SOURCES=$(DEPENDENCIES) -Ccmake.define.DEVGUARD_STAGE=$(STAGE) \
	  -Ccmake.define.CMAKE_DISABLE_FIND_PACKAGE_nlohmann_json=ON
	PATH=$(TOOLS)/bin:$$PATH auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
	  --exclude libc10.so --exclude libtorch_cpu.so --wheel-dir $(STAGE)/audited $(STAGE)/built/*.whl
	test $$(stat -c %s $(STAGE)/audited/*.whl) -le $(WHEEL_LIMIT) || { echo 'The wheel is over 15 MB.'; false; }
	cp $(STAGE)/built/*.tar.gz $(STAGE)/audited/*.whl dist
	ls -l dist

# One after the other, since each environment takes several gigabytes. Needs `make wheel`.
test-releases:
	@failed=; for release in $(RELEASES); do \
	  PYTHON=$(PYTHON) release/test_release $$release || failed="$$failed $$release"; \
	done; test -z "$$failed" || { echo "Failed on torch$$failed"; false; }

build/release/torch-%/.built: $(PART_SOURCES) | $(TOOLS)/.ready $(TOOLCHAIN)/.ready
	@echo 'Compiling for torch $*.'
	@PYTHONPATH=bindings/python $(TOOLS)/bin/python release/prebuild.py $* $(TOOLCHAIN) $(@D)
	@touch $@

$(TOOLS)/.ready:
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/pip install -q auditwheel patchelf
	touch $@

# glibc 2.28, and the newest C++ runtime that manylinux_2_28 allows.
$(TOOLCHAIN)/.ready:
	@command -v micromamba >/dev/null || { echo 'make wheel needs micromamba on PATH, for its compiler.'; false; }
	micromamba create -q -y -p $(TOOLCHAIN)/compiler -c conda-forge gxx_impl_linux-64=12 sysroot_linux-64=2.28
	micromamba create -q -y -p $(TOOLCHAIN)/runtime -c conda-forge --no-deps libstdcxx-ng=7.5
	@# This compiler would make every library search the toolchain's folder first.
	sed -i 's/%{!static:-rpath [^}]*}//' $(TOOLCHAIN)/compiler/lib/gcc/*/*/specs
	touch $@
