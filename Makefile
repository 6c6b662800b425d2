# Each target sets up what it needs in $(VENV), with the newest Python on the path or under pyenv.
PYTHON ?= $(shell sh .ci/find-python)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest

.PHONY: quickstart test test-slow test-long test-h100 test-oracle gpu rehearse lint docs

quickstart: $(VENV)/.core
	$(BIN)/python -m jaxlm.main --config=configs/quickstart.py --cpu $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -n 2 -m "not (oracle or h100 or gpu or slow or long)" $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -n 2 -m "slow and not (oracle or long)" $(ARGS)

test-h100: $(VENV)/.plan
	$(PYTEST) -n 2 --dist=loadgroup -m "h100 and not long" $(ARGS)

test-long: $(VENV)/.plan .venv-oracle/.oracle
	$(PYTEST) -n 2 --dist=loadgroup -m "long and not oracle" $(ARGS)
	.venv-oracle/bin/python -m pytest -m "long and oracle"
	$(MAKE) rehearse ARGS=

# On Python 3.11, which also covers the oldest JAX that we support.
test-oracle: .venv-oracle/.oracle
	.venv-oracle/bin/python -m pytest -n 2 -m "(oracle or oldest_jax) and not long" $(ARGS)

# All that needs a GPU, or the parts named in ARGS. Only the set-up needs the network.
CUDA ?= cuda12
gpu: .venv-$(CUDA)/.gpu .venv-peer/.peer
	.venv-$(CUDA)/bin/python benchmarks/on_gpu.py --peer_python=.venv-peer/bin/python $(ARGS)

# The same at toy size on a CPU.
rehearse: $(VENV)/.dev .venv-oracle/.oracle
	$(BIN)/python benchmarks/on_gpu.py --rehearse --peer_python=.venv-oracle/bin/python $(PARTS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.core
	$(BIN)/python -m jaxlm.config.schema.reference > docs/config.md
	$(BIN)/python -m jaxlm.importers.reference > docs/recipe_keys.md
	$(BIN)/python -m benchmarks.gpu.tables

$(BIN)/python:
	$(or $(PYTHON),$(error jaxlm needs Python 3.11 or later)) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.dev $(VENV)/.plan: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev,$*]"
	touch $@

# Apart from the plan extra and from each other, since two of JAX's CUDA plugins cannot share an environment.
.venv-cuda12/.gpu .venv-cuda13/.gpu: .venv-%/.gpu: pyproject.toml
	$(or $(PYTHON),$(error jaxlm needs Python 3.11 or later)) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet -e ".[dev,$*]"
	touch $@

.venv-oracle/.oracle: pyproject.toml
	$(or $(shell sh .ci/find-python 3.11),$(error The oracle tests need Python 3.11)) -m venv .venv-oracle
	.venv-oracle/bin/python -m pip install --quiet -e ".[dev]" torch==2.13.0 "transformers>=5" accelerate
	.venv-oracle/bin/python -m pip install --quiet --no-deps megatron-core==0.16.1 trl==1.20.0 peft==0.22.0
	touch $@

# Apart from JAX, since PyTorch pins CUDA libraries of its own. For an older driver, add its index to TORCH.
TORCH ?= torch==2.13.0
.venv-peer/.peer:
	$(or $(PYTHON),$(error jaxlm needs Python 3.11 or later)) -m venv .venv-peer
	.venv-peer/bin/python -m pip install --quiet $(TORCH) numpy
	touch $@
