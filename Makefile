# Every target sets up what it needs, inside this folder. See docs/development.md.

PYTHON ?= python3
MODEL ?= -hf HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

# Drivers from 580 run CUDA 13, and from 525 CUDA 12. `EXTRA=` installs no CUDA at all.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null)
CUDA12 := $(if $(wildcard /etc/nv_tegra_release),jetson,cuda12)
EXTRA ?= $(shell echo '$(DRIVER)' | awk -F. '$$1+0 >= 580 {print "cuda13"; exit} $$1+0 >= 525 {print "$(CUDA12)"}')

# Test files run side by side, except where they would compete for a GPU. Many wait out a
# deadline, so three processes suit two cores.
JOBS ?= $(if $(EXTRA),0,3)

UV := .tools/uv/bin/uv
SYNC := $(UV) sync --frozen --inexact $(if $(EXTRA),--extra $(EXTRA))
BIN := .venv/bin

.PHONY: run test test-install test-deploy lint format soak fuzz gateway_memory ceiling setup clean

run: $(UV)
	$(SYNC) --no-dev
	$(BIN)/shardline serve $(MODEL) $(ARGS)

# The NumPy reference's BLAS threads would spin beside the kernels' own. Where Python may not save
# bytecode, each process of each server would compile the source anew.
test: export OPENBLAS_NUM_THREADS = 1
test: setup
	$(BIN)/python -m compileall -q services workers kernels tests/support
	$(BIN)/pytest --ignore tests/install --ignore tests/deploy \
		-n $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-install: setup
	$(BIN)/pytest tests/install $(ARGS)

test-deploy: setup
	$(BIN)/pytest tests/deploy $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

soak fuzz gateway_memory ceiling: setup
	$(BIN)/python -m benchmarks.$@ $(ARGS)

# Beside a CUDA extra, a second NVRTC could be the one that CuPy finds.
setup: $(UV)
	$(SYNC) $(if $(EXTRA),,--group nvrtc)

clean:
	rm -rf .venv .tools

# Debian's Python comes without pip, and then uv's own installer serves.
$(UV):
	if $(PYTHON) -c 'import ensurepip' 2>/dev/null; then \
		$(PYTHON) -m venv .tools/uv && .tools/uv/bin/pip install --quiet 'uv>=0.13,<0.14'; \
	else \
		curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=.tools/uv/bin sh; \
	fi
	test -x $@
