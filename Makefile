# make            installs what is missing and builds; then .venv/bin/sennit runs this tree
# make test       runs the C++ tests and the Python tests
# make test-interop  holds published models and our exports to transformers and PEFT
# make demo       trains a small model on Python's own source, and prints a sample
# make bench      reruns every benchmark of docs/performance.md, on an idle machine
# make lint       checks the code; `make format` mends what it can
# make sanitize   runs the C++ tests under ASan and UBSan, and the threaded ones under TSan
# make fuzz       fuzzes each parser for FUZZ_SECONDS, with Clang and its sanitizers
# make reference  rewrites docs/reference.md, and the table of keys in docs/configuration.md
# make digests    records the programs of the layout tests again, after a change that means to alter them
# make gpu-check  tests and times real GPUs, with no network, from what `make gpu-bundle` packs
# make clean      removes the build, and keeps .venv, data and runs

PYTHON ?= python3
JOBS ?= $(shell nproc)
CMAKE_ARGS ?=
# The version of Python on the machine that `make gpu-check` will run on.
GPU_PYTHON ?= 3.12
GPU_CHECK_ARGS ?=
# A Python with PyTorch: with transformers 5, PEFT and lm-eval for test-interop, and DeepSpeed for bench.
PEER_PYTHON ?= $(PYTHON)
# Another with transformers 4.57, which test-interop also has generate from our exports.
OLDER_PEER_PYTHON ?=
# Some English prose.
INTEROP_TEXT ?= LICENSE
# A folder with 35 GB free on the drive to be measured, and a table for benchmarks/published_runs.py.
BENCH_DIR ?= build
PUBLISHED_RUNS ?=
# A few megabytes of text, for the benchmarks that learn it.
BENCH_TEXT ?=
FUZZ_SECONDS ?= 600
# Names of files in tests/fuzz. None is all.
FUZZ_TARGETS ?=

BIN := .venv/bin
CONFIGURE = cmake -S . -B build -G Ninja --log-level=WARNING \
  -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" $(CMAKE_ARGS)
CXX_FILES = $(shell find $(wildcard csrc tests examples benchmarks) -name '*.cpp' -o -name '*.h' \
  -o -name '*.cu' -o -name '*.cuh')
# cuDNN's frontend would take minutes to check, and without CUDA its users cannot be.
NEED_CUDA = csrc/device/cuda/% csrc/comm/nccl/% tests/cuda/%
UNCHECKED = $(if $(wildcard build/lint/tests/cuda),%/cudnn_graph.cpp,$(NEED_CUDA))
TIDY_FILES = $(filter-out $(UNCHECKED),$(filter %.cpp,$(CXX_FILES)))
# The Eigen products and the fuzz targets are checked too, though this build leaves them out.
TIDY = clang-tidy -p build/lint --quiet --extra-arg=-fno-caret-diagnostics \
  --extra-arg=-isystem/usr/include/eigen3 --extra-arg=-I$(CURDIR)/tests/cpp
STDLIB = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')

# Containers and CI run as root.
export OMPI_ALLOW_RUN_AS_ROOT = 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = 1

.PHONY: all core configure-tests test test-interop bench sanitize fuzz demo lint format reference
.PHONY: digests configure-lint
.PHONY: gpu-bundle gpu-check clean checkers
.NOTPARALLEL:

# The CUDA plug-in is built where nvcc is found.
all: core
	cmake --build build -j $(JOBS) --target sennit_cuda
	cmake --install build --prefix python

core: .venv/.installed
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

configure-tests: .venv/.installed
	$(CONFIGURE) -DSENNIT_TESTS=ON

# The tests start Python over and over, so they need its bytecode cache. Their jobs share the cores,
# so idle threads must not spin. A file stays on one worker, since its tests share jobs.
test: all configure-tests
	third_party/install.sh --test
	cmake --build build -j $(JOBS)
	ctest --test-dir build --output-on-failure --timeout 600 -j $(JOBS)
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive \
	  $(BIN)/pytest --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile

test-interop: core
	$(BIN)/pip install --quiet --disable-pip-version-check lm-eval
	$(BIN)/pytest tests/interop -o pythonpath=tests/python -rsP --peer="$(PEER_PYTHON)" \
	  --older-peer="$(OLDER_PEER_PYTHON)" --text="$(INTEROP_TEXT)"

bench: BENCH = $(BIN)/python benchmarks
bench: core configure-tests
	cmake --build build -j $(JOBS) --target bench_offload
	$(BENCH)/versus_pytorch.py "$(PEER_PYTHON)"
	$(if $(BENCH_TEXT),$(BENCH)/lora.py "$(PEER_PYTHON)" "$(BENCH_TEXT)")
	$(BENCH)/step_profile.py
	$(BENCH)/step_profile.py --precision bf16
	$(BENCH)/expert_and_context.py
	$(if $(BENCH_TEXT),$(BENCH)/sparse_versus_dense.py "$(BENCH_TEXT)",@echo "no BENCH_TEXT to learn")
	$(BENCH)/muon.py cost
	$(if $(BENCH_TEXT),$(BENCH)/muon.py race "$(BENCH_TEXT)")
	$(BENCH)/scaling.py
	$(BENCH)/slow_link.py
	$(BENCH)/links.py
	$(if $(BENCH_TEXT),$(BENCH)/links.py --text "$(BENCH_TEXT)")
	$(BENCH)/islands.py failures
	$(BENCH)/islands.py useful
	$(if $(BENCH_TEXT),$(BENCH)/islands.py text "$(BENCH_TEXT)")
	$(BENCH)/checkpoints.py "$(PEER_PYTHON)"
	$(BENCH)/save_cpu.py
	$(BENCH)/start_save_resume.py
	$(BENCH)/offload.py "$(PEER_PYTHON)" "$(BENCH_DIR)"
	$(BENCH)/early_updates.py "$(BENCH_DIR)"
	$(BENCH)/planned_versus_measured.py
	$(BENCH)/planning_speed.py
	$(if $(PUBLISHED_RUNS),$(BENCH)/published_runs.py "$(PUBLISHED_RUNS)",@echo "no PUBLISHED_RUNS to plan")

demo: $(if $(wildcard /dev/nvidiactl /usr/lib/wsl/lib/libcuda.so.1),all,core)
	$(BIN)/sennit prepare "$(STDLIB)/*.py" -o data/demo/train
	$(BIN)/sennit prepare "$(STDLIB)/logging/*.py" -o data/demo/validation
	rm -rf runs/demo
	$(BIN)/sennit train configs/demo.yaml -n 2
	$(BIN)/sennit generate runs/demo --prompt "def "

checkers: .venv/.installed
	third_party/install.sh --lint

# clang-tidy takes each source by itself, which also shows that it includes all that it needs.
configure-lint: .venv/.installed
	$(subst -B build,-B build/lint,$(CONFIGURE)) -DSENNIT_TESTS=ON -DSENNIT_UNITY=OFF

lint: checkers configure-lint
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@printf '%s\n' $(TIDY_FILES) | xargs -P $(JOBS) -n 1 $(TIDY)

format: checkers
	@clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# Clang's OpenMP, unlike GCC's, tells TSan of its barriers. Open MPI and oneDNN are not instrumented.
SANITIZED = -S . -G Ninja --log-level=WARNING -DSENNIT_TESTS=ON -DSENNIT_PYTHON=OFF -DSENNIT_CUDA=OFF
THREADED = planner device comm storage checkpoint runtime
sanitize: .venv/.installed
	third_party/install.sh --clang
	cmake $(SANITIZED) -B build/address -DSENNIT_SANITIZE=address,undefined
	cmake --build build/address -j $(JOBS)
	ctest --test-dir build/address --output-on-failure -j $(JOBS)
	CC=clang CXX=clang++ cmake $(SANITIZED) -B build/thread -DSENNIT_SANITIZE=thread
	cmake --build build/thread -j $(JOBS) --target $(THREADED:%=test_%)
	TSAN_OPTIONS=ignore_noninstrumented_modules=1 ctest --test-dir build/thread --output-on-failure \
	  -j $(JOBS) -R "$$(echo $(THREADED) | tr ' ' '|')"

fuzz: .venv/.installed
	third_party/install.sh --clang
	CC=clang CXX=clang++ cmake -S tests/fuzz -B build/fuzz -G Ninja --log-level=WARNING
	cmake --build build/fuzz -j $(JOBS)
	$(BIN)/python tests/fuzz/run.py build/fuzz $(FUZZ_SECONDS) $(FUZZ_TARGETS)

reference: core
	$(BIN)/python tests/python/test_config_reference.py
	$(BIN)/python tests/python/test_api_reference.py

digests: configure-tests
	cmake --build build -j $(JOBS) --target test_program
	SENNIT_RECORD_DIGESTS=1 build/tests/cpp/test_program 'random *,sampling programs*'

gpu-bundle: .venv/.installed
	third_party/bundle.sh gpu-bundle.tar.gz $(BIN)/pip $(GPU_PYTHON)

gpu-check:
	$(PYTHON) tests/cuda/gpu_check.py gpu-bundle.tar.gz gpu-report.md --jobs $(JOBS) $(GPU_CHECK_ARGS)

clean:
	rm -rf build python/sennit/*.so
