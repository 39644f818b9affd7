# Every target sets up what it needs. Only Python 3.11 or later, make and a C compiler must be there already,
# and micromamba for the programs that come from conda-forge. `test-platforms` needs root on Debian.
PYTHON ?= python3
BIN = .venv/bin
INSTALL = -m pip install -q --no-compile
PYTEST = $(BIN)/python -m pytest -q -n 2
NATIVE_SOURCES = setup.py pyproject.toml $(wildcard src/memmapdict/kernels/csrc/*)
# LeRobot 0.3.3 writes its format v2.1, and 0.4.4 writes v3.0.
PEERS = $(patsubst %,.venv-bench/peers/%.done,lerobot-0.3.3 lerobot-0.4.4 robomimic-0.3.0)
# These fork a writer for each line that it runs.
EVERY_LINE = kill_at_any_line or killed_at_any_line
EVERY_LINE_FILES = $(shell grep -rlE --include='test_*.py' --exclude-dir=heavy '$(subst $() or ,|,$(EVERY_LINE))' tests)
WEED = .seaweedfs/bin/weed
PLATFORMS = $(patsubst .ci/platforms/%,platform-%,$(wildcard .ci/platforms/*))
# QUICK=1 keeps `test-heavy`, `sanitize` and `test-platforms` within the time that CI has.
NOT_SLOW = $(if $(QUICK),-m "not slow")
# What gives the extension most to do.
QUICKLY_SANITIZED = tests/kernels tests/compression tests/replay tests/remote/test_cached_reads.py \
	$(patsubst %,tests/disk/test_%.py,compressed_damage damage fuzz heap) \
	$(patsubst %,tests/container/test_%.py,against_numpy batches codecs odd_memory padding writes) \
	--deselect "tests/container/test_against_numpy.py::test_against_numpy[numpy-tiny limits]"
# What starts interpreters or makes many files, and differs little between the kernels.
SLOW_ON_NUMPY = test_map or test_proportion or spawn or open_at_exit or never_loads_torch or 500_shards
KILLS ?= 1000
SECONDS ?= 60
# The tests start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

HEAVY_PARTS = heavy-folder heavy-numpy heavy-peers heavy-every-line
.PHONY: demo test test-heavy test-buckets test-platforms test-gpu lint sanitize kills fuzz bench docs dist lock clean
.PHONY: peers $(HEAVY_PARTS) $(PLATFORMS)

demo: .venv/demo.done .venv/package.done
	$(BIN)/python examples/demo.py

test: .venv/test.done .venv/package.done
	MEMMAPDICT_NATIVE=1 $(PYTEST) -k "not ($(EVERY_LINE))"

# Its parts wait a good deal, for the disk and for other processes, so `make -j2` is quicker. The longest is first.
test-heavy: $(HEAVY_PARTS)

heavy-folder: .venv/heavy.done .venv/dist.done .venv/package.done
	MEMMAPDICT_NATIVE=1 $(PYTEST) --dist loadfile tests/heavy --ignore tests/heavy/buckets $(NOT_SLOW)

heavy-numpy: .venv/test.done .venv/package.done
	MEMMAPDICT_NATIVE=0 $(PYTEST) tests/container tests/replay $(if $(QUICK),-k "not ($(SLOW_ON_NUMPY))")

# TorchRL's prioritized samplers load only with the benchmarks' version of torch, and the peers are installed beside it.
heavy-peers: peers
	MEMMAPDICT_NATIVE=1 .venv-bench/bin/python -m pytest -q tests/heavy/torchrl_prioritized.py tests/heavy/peer_*.py

heavy-every-line: .venv/test.done .venv/package.done
	MEMMAPDICT_NATIVE=1 $(PYTEST) -k "$(EVERY_LINE)" $(EVERY_LINE_FILES)

test-buckets: .venv/heavy.done .venv/package.done $(WEED)
	MEMMAPDICT_NATIVE=1 .ci/buckets $(BIN)/python -n 2 tests/heavy/buckets

# One part is `make platform-nfs`, say.
test-platforms: $(PLATFORMS)

$(PLATFORMS): platform-%: .venv/test.done .venv/dist.done .venv/package.done
	.ci/platforms/$* $(BIN)/python $(NOT_SLOW)

# In an environment that has torch with CUDA already, as in `make test-gpu PYTHON=/opt/env/bin/python`.
test-gpu:
	.ci/gpu $(PYTHON) $(ROW)

lint: .venv/heavy.done .venv/package.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	.ci/conda .platforms/actionlint actionlint=1.7.12 shellcheck=0.11.0
	PATH="$(CURDIR)/.platforms/actionlint/bin:$$PATH" actionlint

sanitize: .venv/test.done .venv/package.done
	.ci/sanitize $(BIN)/python $(if $(QUICK),$(QUICKLY_SANITIZED))

kills: .venv/test.done .venv/package.done
	KILLS=$(KILLS) $(BIN)/python -m pytest -q tests/heavy/test_kills.py tests/heavy/test_replay_kills.py

fuzz: .venv/test.done .venv/fuzz.done .venv/package.done
	$(BIN)/python -m fuzz --seconds $(SECONDS)

# ROW names rows or tables, as in `make bench ROW=control`.
bench: peers $(WEED)
	.venv-bench/bin/python -m benchmarks $(ROW)

docs: .venv/docs.done
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# TARGETS may name any of linux-64, linux-aarch64, osx-64, osx-arm64 and win-64. The default is the first two.
dist: .venv/dist.done
	.ci/dist $(BIN)/python dist $(TARGETS)

# After a change to the requirements. UPGRADE=--upgrade also takes newer versions.
lock: .venv/lock.done
	.ci/lock $(BIN)/uv $(UPGRADE)

clean:
	rm -rf .venv .venv-bench .venv-gpu .seaweedfs .platforms build dist site src/*.egg-info src/memmapdict/kernels/*.so

.venv/pyvenv.cfg .venv-bench/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

.venv/%.done: requirements/%.txt requirements/dev.lock .venv/pyvenv.cfg
	$(BIN)/python $(INSTALL) -c requirements/dev.lock -r $<
	touch $@

.venv/test.done: .venv/demo.done
.venv/heavy.done: .venv/test.done
# Two installs into one environment take turns.
ifneq ($(filter lint,$(MAKECMDGOALS)),)
.venv/package.done: | .venv/test.done
.venv/heavy.done: | .venv/package.done
.venv/docs.done: | .venv/heavy.done
.venv/dist.done: | .venv/docs.done
endif

.venv/package.done: $(NATIVE_SOURCES) .venv/demo.done
	$(BIN)/python $(INSTALL) -c requirements/dev.lock --no-build-isolation -e .
	touch $@

.venv-bench/requirements.done: requirements/bench.txt requirements/peers.txt requirements/bench.lock .venv-bench/pyvenv.cfg
	.venv-bench/bin/python $(INSTALL) -c requirements/bench.lock -r $<
	touch $@

.venv-bench/bench.done: $(NATIVE_SOURCES) .venv-bench/requirements.done
	.venv-bench/bin/python $(INSTALL) -c requirements/bench.lock --no-build-isolation -e .
	touch $@

peers: $(PEERS)

# Both environments build the extension in place. Under -j they take turns, and no test runs meanwhile.
ifneq ($(filter peers test-heavy,$(MAKECMDGOALS)),)
.venv-bench/bench.done: | .venv/package.done
$(HEAVY_PARTS): | .venv-bench/bench.done
endif

# Each has a folder of its own, which benchmarks/peers.py puts on the path.
.venv-bench/peers/%.done: | .venv-bench/bench.done
	.venv-bench/bin/python -m pip install -q --no-deps --upgrade --target $(basename $@) $(subst -,==,$*)
	touch $@

# SeaweedFS is the S3 server of the tests and the benchmarks.
$(WEED):
	.ci/conda .seaweedfs seaweedfs=4.18
