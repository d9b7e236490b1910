PYTHON ?= python3
BIN := .venv/bin
UV := build/uv/bin/uv
OLDEST_PYTHON := 3.11
PYTHON_VERSIONS := $(OLDEST_PYTHON) 3.12 3.13 3.14 3.15
PLATFORMS := x86_64-manylinux_2_28 aarch64-manylinux_2_28

# uv would otherwise fetch an interpreter for each version that it resolves for.
export UV_PYTHON_DOWNLOADS := never

.PHONY: demo test test-slow test-floors check-pins bench gpu-check programs protos

# The package alone.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# The package and the development tools.
.venv/ready: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/python examples/make_clicks.py out/clicks
	$(BIN)/psgpu-train --fleet-desc examples/adagrad.prototxt --data-feed out/clicks/feed.prototxt \
		--train out/clicks/train --eval out/clicks/eval --hidden 64,32 \
		--dump-fields label,prediction --output out/demo --overwrite

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not slow'

test-slow: .venv/ready
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow

$(UV): constraints.txt
	$(PYTHON) -m venv build/uv
	build/uv/bin/pip install --quiet --constraint constraints.txt uv
	touch $@

# Resolves the pins to wheels for each Python and platform, and then the floors, from metadata alone.
# `torch===` matches the file on PyPI only, whereas `torch==` also matches a CPU build, which has fewer requirements.
check-pins: $(UV)
	sed 's/^torch==/torch===/' constraints.txt > build/pypi-constraints.txt
	@for platform in $(PLATFORMS); do for python in $(PYTHON_VERSIONS); do \
		echo "Resolving for Python $$python on $$platform"; \
		$(UV) pip compile --quiet pyproject.toml --all-extras --constraint build/pypi-constraints.txt \
			--python-version $$python --python-platform $$platform --only-binary :all: > /dev/null || exit 1; \
	done; done
	$(UV) pip compile --quiet pyproject.toml --all-extras --constraint constraints-floors.txt \
		--python-version $(OLDEST_PYTHON) --only-binary :all: > /dev/null

build/floors/ready: pyproject.toml constraints-floors.txt | $(UV)
	$(UV) venv --quiet --clear --python $(OLDEST_PYTHON) build/floors
	$(UV) pip install --quiet --python build/floors --constraint constraints-floors.txt --editable '.[dev,report,tensorboard]'
	touch $@

# Every test, with every dependency at the oldest version that pyproject.toml allows.
test-floors: build/floors/ready
	build/floors/bin/pytest --numprocesses 2 --dist loadgroup

# An S3 server and grpcurl for two tests, which skip without them, and Redis for the benchmark.
programs: build/programs

build/programs:
	micromamba create --quiet --yes --prefix ./$@ --channel conda-forge seaweedfs grpcurl redis-server

# ONLY names groups or probes, as in ONLY="whole linear". ONLY=--help lists the groups.
bench: .venv/ready
	$(BIN)/pip install --quiet --constraint constraints.txt redis hiredis
	$(BIN)/python -m tools.bench $(ONLY)

gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) tools/gpu_check.py

# Code from this old generator runs on protobuf 5, 6 and 7; newer generators tie it to their own version.
protos:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.62.3 setuptools
	build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. psgpu/protos/*.proto
