# Every target sets up what it needs. Only Python 3.11 or later, make and a C compiler must be there already,
# and micromamba for `test-buckets` and `bench`.
PYTHON ?= python3
BIN = .venv/bin
PYTEST = $(BIN)/python -m pytest -q -n 2
NATIVE_SOURCES = setup.py pyproject.toml $(wildcard src/memmapdict/kernels/csrc/*)
# LeRobot 0.3.3 writes its format v2.1, and 0.4.4 writes v3.0.
PEERS = $(patsubst %,.venv-bench/peers/%.done,lerobot-0.3.3 lerobot-0.4.4 robomimic-0.3.0)
# These fork a writer for each line that it runs.
EVERY_LINE = kill_at_any_line or killed_at_any_line
EVERY_LINE_FILES = $(shell grep -rlE --include='test_*.py' --exclude-dir=heavy '$(subst $() or ,|,$(EVERY_LINE))' tests)
WEED = .seaweedfs/bin/weed
KILLS ?= 1000
SECONDS ?= 60
# The tests start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

HEAVY_PARTS = heavy-folder heavy-numpy heavy-peers heavy-every-line
.PHONY: demo test test-heavy test-buckets test-gpu lint sanitize kills fuzz bench dist compatibility clean
.PHONY: peers $(HEAVY_PARTS)

demo: .venv/demo.done .venv/package.done
	$(BIN)/python examples/demo.py

test: .venv/test.done .venv/package.done
	MEMMAPDICT_NATIVE=1 $(PYTEST) -k "not ($(EVERY_LINE))"

# Its parts wait a good deal, for the disk and for other processes, so `make -j2` is quicker. The longest is first.
test-heavy: $(HEAVY_PARTS)

heavy-folder: .venv/heavy.done .venv/package.done
	MEMMAPDICT_NATIVE=1 $(PYTEST) --dist loadfile tests/heavy --ignore tests/heavy/buckets

heavy-numpy: .venv/test.done .venv/package.done
	MEMMAPDICT_NATIVE=0 $(PYTEST) tests/container tests/replay

# TorchRL's prioritized samplers load only with the benchmarks' version of torch, and the peers are installed beside it.
heavy-peers: peers
	MEMMAPDICT_NATIVE=1 .venv-bench/bin/python -m pytest -q tests/heavy/torchrl_prioritized.py tests/heavy/peer_*.py

heavy-every-line: .venv/test.done .venv/package.done
	MEMMAPDICT_NATIVE=1 $(PYTEST) -k "$(EVERY_LINE)" $(EVERY_LINE_FILES)

test-buckets: .venv/heavy.done .venv/package.done $(WEED)
	MEMMAPDICT_NATIVE=1 .ci/buckets $(BIN)/python -n 2 tests/heavy/buckets

# In an environment that has torch with CUDA already, as in `make test-gpu PYTHON=/opt/env/bin/python`.
test-gpu:
	.ci/gpu $(PYTHON) $(ROW)

lint: .venv/heavy.done .venv/package.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sanitize: .venv/test.done .venv/package.done
	.ci/sanitize $(BIN)/python

kills: .venv/test.done .venv/package.done
	KILLS=$(KILLS) $(BIN)/python -m pytest -q tests/heavy/test_kills.py tests/heavy/test_replay_kills.py

fuzz: .venv/test.done .venv/fuzz.done .venv/package.done
	$(BIN)/python -m fuzz --seconds $(SECONDS)

# ROW names rows or tables, as in `make bench ROW=control`.
bench: peers $(WEED)
	.venv-bench/bin/python -m benchmarks $(ROW)

dist: .venv/test.done
	$(BIN)/python -m build

compatibility: .venv/test.done
	$(BIN)/python -m pip install -q uv
	.ci/compatibility

clean:
	rm -rf .venv .venv-bench .venv-gpu .seaweedfs build dist src/*.egg-info src/memmapdict/kernels/*.so

.venv/pyvenv.cfg .venv-bench/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

.venv/%.done: requirements/%.txt .venv/pyvenv.cfg
	$(BIN)/python -m pip install -q --no-compile -r $<
	touch $@

.venv/test.done: .venv/demo.done
.venv/heavy.done: .venv/test.done

.venv/package.done: $(NATIVE_SOURCES) .venv/demo.done
	$(BIN)/python -m pip install -q --no-build-isolation -e .
	touch $@

.venv-bench/requirements.done: requirements/bench.txt requirements/peers.txt .venv-bench/pyvenv.cfg
	.venv-bench/bin/python -m pip install -q --no-compile -r $<
	touch $@

.venv-bench/bench.done: $(NATIVE_SOURCES) .venv-bench/requirements.done
	.venv-bench/bin/python -m pip install -q --no-build-isolation -e .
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
	@command -v micromamba >/dev/null || { echo "micromamba is needed, to install SeaweedFS from conda-forge." >&2; exit 1; }
	rm -rf .seaweedfs
	micromamba create -q -y -p "$(CURDIR)/.seaweedfs" --override-channels -c conda-forge seaweedfs=4.18 \
		|| { rm -rf .seaweedfs; exit 1; }
