# make            installs what is missing and builds; then .venv/bin/sennit runs this tree
# make test       runs the C++ tests and the Python tests
# make demo       trains a small model on Python's own source, and prints a sample
# make lint       checks the code; `make format` mends what it can
# make reference  rewrites the table of keys in docs/configuration.md
# make clean      removes the build, and keeps .venv, data and runs

PYTHON ?= python3
JOBS ?= $(shell nproc)
CMAKE_ARGS ?=

BIN := .venv/bin
CONFIGURE = cmake -S . -B build -G Ninja --log-level=WARNING \
  -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" $(CMAKE_ARGS)
CXX_FILES = $(shell find $(wildcard csrc tests examples benchmarks) -name '*.cpp' -o -name '*.h')
# The Eigen products are checked too, though a build that has oneDNN leaves them out.
TIDY = clang-tidy -p build --quiet --extra-arg=-fno-caret-diagnostics \
  --extra-arg=-isystem/usr/include/eigen3
STDLIB = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')

# Containers and CI run as root.
export OMPI_ALLOW_RUN_AS_ROOT = 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = 1

.PHONY: all test demo lint format reference clean checkers
.NOTPARALLEL:

all: .venv/.installed
	$(CONFIGURE)
	cmake --build build -j $(JOBS) --target _core
	cmake --install build --prefix python

# pip only links the package to python/. CMake builds the extension, once, for it and the tests.
.venv/.installed: pyproject.toml third_party/install.sh
	third_party/install.sh
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Sennit needs Python 3.11 or later; name one, as in: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]' \
	  --config-settings=wheel.cmake=false --config-settings=editable.mode=inplace
	touch $@

test: all
	$(CONFIGURE) -DSENNIT_TESTS=ON
	cmake --build build -j $(JOBS)
	ctest --test-dir build --output-on-failure --timeout 600
	$(BIN)/pytest

demo: all
	$(BIN)/sennit prepare "$(STDLIB)/*.py" -o data/demo/train
	$(BIN)/sennit prepare "$(STDLIB)/logging/*.py" -o data/demo/validation
	rm -rf runs/demo
	$(BIN)/sennit train configs/demo.yaml -n 2
	$(BIN)/sennit generate runs/demo --prompt "def "

checkers: .venv/.installed
	third_party/install.sh --lint

lint: checkers
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(CONFIGURE) -DSENNIT_TESTS=ON
	@printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 $(TIDY)

format: checkers
	@clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

reference: all
	$(BIN)/python tests/python/test_config_reference.py

clean:
	rm -rf build python/sennit/_core.*.so
