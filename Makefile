PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow bench gpu-check programs protos

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: .venv/ready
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

# An S3 server and grpcurl for two tests, which skip without them, and Redis for the benchmark.
programs: build/programs

build/programs:
	micromamba create --quiet --yes --prefix ./$@ --channel conda-forge seaweedfs grpcurl redis-server

bench: .venv/ready
	$(BIN)/pip install --quiet --constraint constraints.txt redis hiredis
	$(BIN)/python -m tools.bench $(ONLY)

gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) tools/gpu_check.py

# Code from this old generator runs on protobuf 5, 6 and 7; newer generators tie it to their own version.
protos:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.62.3 setuptools
	build/protoc/bin/python -m grpc_tools.protoc -Iprotos --python_out=. --pyi_out=. protos/psgpu/protos/*.proto
