PYTHON ?= python3
VENV ?= .venv
PY := $(VENV)/bin/python
FAKE := build/fakecuda
CORE := $(shell find cuda_graphkit -name '*.pyx' -o -name '*.pxd' -o -name '*.h')
DRIVER := $(filter-out %/cupti.c,$(wildcard tests/fakecuda/*.c))
HEADERS = $(shell $(PY) -c 'import nvidia; print(*(f"-I{p}/cu13/include" for p in nvidia.__path__))')
FAKE_CC = $(CC) -O1 -g -Wall -Werror -D_GNU_SOURCE -shared -fPIC -fvisibility=hidden $(HEADERS) $(FAKE_FLAGS)
PARALLEL ?= -n auto --maxprocesses 4 --dist worksteal
# The releases of PyTorch to test: those of CI, or TORCH=all, or a list such as TORCH="2.9 2.13".
LISTED = $(shell grep -oP '^torch==\K\S+(?=.*$(1))' .ci/requirements-torch.txt)
RELEASES = $(if $(filter all,$(TORCH)),$(call LISTED,),$(or $(TORCH),$(call LISTED,in CI)))
TORCH_TESTS := tests/frameworks tests/test_docs.py

.PHONY: demo test test-torch simulated-driver lint cupti-headers

demo: $(FAKE)/libcuda.so.1
	@if $(PY) tests/backend.py; then $(PY) examples/demo.py --time; else \
	  echo "No GPU was found, so this runs on the simulated driver and measures no timings."; \
	  LD_LIBRARY_PATH=$(FAKE) $(PY) examples/demo.py && \
	  echo && echo "4. A report of a trace that was recorded earlier on a GPU: tests/data/profile-1.0.json" && \
	  $(PY) -m cuda_graphkit report tests/data/profile-1.0.json; fi

test: simulated-driver
	$(PY) -m pytest $(PARALLEL) $(ARGS)

# Two releases run side by side, and each is tried even after one has failed. They do not use xdist, whose
# workers have a second thread: beside one, a PyTorch before 2.12 may keep random draws eager.
test-torch:
	@$(MAKE) --no-print-directory -k -j2 -O $(addprefix test-torch-,$(RELEASES))

test-torch-%:
	MAKEFLAGS= .ci/with-torch $* python -m pytest $(or $(ARGS),$(TORCH_TESTS))

simulated-driver: $(FAKE)/libcuda.so.1 $(FAKE)/cupti/libcupti.so.13

lint: $(VENV)/installed
	$(PY) -m pip install -q ruff cython-lint mypy
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	PATH="$(abspath $(VENV))/bin:$$PATH" cython-lint $(filter-out %.h,$(CORE))
	$(VENV)/bin/mypy
	$(PY) -m mypy.stubtest --mypy-config-file pyproject.toml --allowlist .ci/stubtest-allowlist \
	  $(subst /,.,$(basename $(filter %.pyx,$(CORE))))

cupti-headers: $(addprefix build/cupti/13.,0 1 2 3 4 5) $(addprefix build/cupti/12.,4 5 6 8 9)

build/cupti/%: | $(VENV)/installed
	$(PY) -m pip install -q --no-deps --target $@ 'nvidia-cuda-cupti$(if $(filter 12.%,$*),-cu12)==$*.*'

$(VENV)/installed: pyproject.toml setup.py $(CORE)
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -q -e '.[test]'
	touch $@

$(FAKE)/libcuda.so.1: Makefile $(DRIVER) tests/fakecuda/fake.h examples/kernels.cu tests/repro/indirect.cu $(VENV)/installed
	@mkdir -p $(@D)
	@$(FAKE_CC) -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic -o $@ $(DRIVER) -lpthread

$(FAKE)/cupti/libcupti.so.13: tests/fakecuda/cupti.c $(FAKE)/libcuda.so.1
	@mkdir -p $(@D)
	@$(FAKE_CC) -Wl,-soname,libcupti.so.13 -Wl,--default-symver -o $@ $^
