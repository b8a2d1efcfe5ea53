PYTHON ?= python3
BIN := .venv/bin
KERNEL := core/tmon/probe/kernels

.PHONY: demo test test-slow sweep lint snapshots docs bench fuzz gpu-check

demo: .venv/installed
	$(BIN)/tmon demo

test: .venv/dev-installed
	$(BIN)/pytest -q -n 2 -m 'not slow and not long'

test-slow: .venv/dev-installed
	$(BIN)/pytest -q -n 2 -m 'slow or long'

# 2,000 generated jobs, each alone and under tmon.
sweep: .venv/dev-installed
	$(BIN)/python tests/unharmed/sweep.py

# Ruff's cache misses that a new file can change how another file's imports sort.
lint: .venv/dev-installed
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

snapshots: .venv/dev-installed
	$(BIN)/pytest -q tests/screens --snapshot-update

# Rewrites the generated parts of docs/reference/commands.md and rules.md.
docs: .venv/installed
	$(BIN)/python docs/generate.py

# ICEFALL=path/to/a/checkout adds icefall's own hooks to the peers.
bench: .venv/installed
	$(BIN)/pip install -q lovely-tensors torchlens traceml-ai safetensors tensorboard
	$(BIN)/python bench/kernels.py --only calls
	$(BIN)/python bench/attach.py
	$(BIN)/python bench/viewer.py
	$(BIN)/python bench/files.py
	$(BIN)/python bench/recording.py
	$(BIN)/python bench/simulated_gpu.py
	$(BIN)/python bench/overhead.py $(if $(ICEFALL),--icefall $(ICEFALL))

fuzz: .venv/dev-installed
	$(BIN)/python bench/fuzz.py

# Installs nothing, and runs in $(PYTHON) as it is.
gpu-check:
	$(PYTHON) bench/gpu_check.py

# torch goes first and by itself, so that nothing else chooses another build of it.
.venv/installed: pyproject.toml $(wildcard core/tmon/probe/*/*.c $(KERNEL)/*.h)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e .
	$(BIN)/python -m compileall -q core tui
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
