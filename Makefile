# Every target sets up its own virtual environment first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
OLDEST_RAY := $(VENV)/ray-2.55
OLDEST_TRANSFORMERS := $(VENV)/transformers-5.3
OLDEST_TRL := $(VENV)/trl-1.20
CLIENTS := $(VENV)/clients
RL_CLIENTS := $(VENV)/rl-clients
VERL := $(VENV)/verl-0.9.1
# The Tritons of the oldest and the newest supported torch. constraints.txt has the one between.
OTHER_TRITONS := 3.6.0 3.8.0
RAY_TESTS := $(patsubst %,tests/integration/test_%.py,executor private_ray replicas shared_cluster)
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# The demo has two ranks, which would need two GPUs.
DEVICE ?= cpu
# The engines that `bench` compares with are no dependencies, so they get a folder of their own.
PEERS ?= .peers

# Two test processes share the cores, so a thread that waits for work must sleep, not spin.
# They compare bits with ranks on the CPU, so they see no GPU. `test-gpu` is for those.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_WAIT_POLICY=passive $(BIN)/pytest

# Python compiles only the modules that get imported, a small share of those installed, and must
# keep their bytecode for the many processes that the tests start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-oldest-ray test-oldest-transformers test-other-tritons lint kernels
.PHONY: test-oldest-trl fuzz bench peers check-cuda test-gpu bench-gpu

demo: $(READY)
	$(BIN)/tokenshard generate $(MODEL) --tensor-parallel-size 2 --device $(DEVICE) \
		--prompt "The capital of France is" --top-k 5 --seed 123 --logprobs 5 --return-sampling-mask

test: $(READY)
	$(MAKE) --no-print-directory --jobs 2 lint kernels
	$(PYTEST) -n 2 --dist loadgroup --no-loadscope-reorder --durations 10 -m 'not slow' \
		$(or $(ARGS),--every-kernel)

test-slow: $(CLIENTS)/.installed $(RL_CLIENTS)/.installed $(VERL)/.installed
	$(PYTEST) -n 2 --dist loadgroup --no-loadscope-reorder --durations 10 -m slow \
		--clients=$(abspath $(CLIENTS)) --rl-clients=$(abspath $(RL_CLIENTS)) \
		--verl=$(abspath $(VERL)) $(ARGS)
	$(if $(ARGS),,$(MAKE) --no-print-directory test-oldest-ray test-oldest-transformers \
		test-oldest-trl test-other-tritons)

# Only Ray itself is swapped, which is far quicker than a second environment.
test-oldest-ray: $(OLDEST_RAY)/.installed
	PYTHONPATH=$(abspath $(OLDEST_RAY)) $(PYTEST) --no-job-server $(RAY_TESTS) $(ARGS)

test-oldest-transformers: $(OLDEST_TRANSFORMERS)/.installed
	$(PYTEST) tests/test_oldest_transformers.py --transformers=$(abspath $(OLDEST_TRANSFORMERS)) $(ARGS)

# Only this release has OnlineDPO, and it leaves sleep and buffers to the plug.
test-oldest-trl: $(OLDEST_TRL)/.installed
	PYTHONPATH=$(abspath $(OLDEST_TRL)) $(PYTEST) tests/training/test_trl_colocate.py \
		tests/training/test_trl_trainers.py -k 'OnlineDPO or sleep' $(ARGS)

test-other-tritons: $(OTHER_TRITONS:%=$(VENV)/triton-%/.installed)
	$(foreach release,$(OTHER_TRITONS),PYTHONPATH=$(abspath $(VENV)/triton-$(release)) \
		$(PYTEST) -n 2 tests/kernels/test_machine_code.py $(ARGS) &&) true

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# One short run compiles the common CPU kernels. Otherwise each test process and each Ray worker
# would compile them, all at the same time.
kernels: $(READY)
	$(BIN)/tokenshard generate tests/compat/released/model --device cpu --executor inline \
		--prompt a --top-k 5 --logprobs 5 --return-sampling-mask > /dev/null

fuzz: $(READY)
	$(PYTEST) -s tests/test_composition.py --requests 10000 $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks --peers '$(PEERS)' $(ARGS)

peers: $(READY)
	$(BIN)/python -m benchmarks.peers '$(PEERS)' $(ARGS)

# The part of `test` that checks the CUDA path without a GPU.
check-cuda: $(READY)
	$(PYTEST) -n 2 --dist loadgroup tests/cuda tests/gpu tests/kernels \
		$(or $(ARGS),--every-kernel)

test-gpu: $(READY)
	$(BIN)/python -m tests.gpu $(ARGS)

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

$(CLIENTS)/.installed: $(READY) tests/clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --no-compile --requirement tests/clients/requirements.txt
	touch $@

# SkyRL asks for Python 3.12 and a GPU's packages. Its clients need neither, and use our torch.
$(RL_CLIENTS)/.installed: $(READY) tests/clients/rl-requirements.txt
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(RL_CLIENTS) \
		--constraint constraints.txt --requirement tests/clients/rl-requirements.txt
	$(BIN)/pip install --quiet --no-compile --no-deps --ignore-requires-python --upgrade \
		--target $(RL_CLIENTS) skyrl==0.5.0 skyrl-gym==0.4.0
	touch $@

$(VERL)/.installed: $(READY) tests/verl_runs/requirements.txt
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(VERL) \
		--requirement tests/verl_runs/requirements.txt
	touch $@

$(OLDEST_RAY)/.installed: $(READY)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(OLDEST_RAY) ray==2.55.0
	touch $@

$(OLDEST_TRL)/.installed: $(READY)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(OLDEST_TRL) trl==1.20.0
	touch $@

# That release refuses the newest tokenizers and hub client, and the older client needs httpx.
$(OLDEST_TRANSFORMERS)/.installed: $(READY)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(OLDEST_TRANSFORMERS) \
		transformers==5.3.0 tokenizers==0.22.2 huggingface_hub==1.3.0 httpx==0.28.1 httpcore==1.0.9
	touch $@

$(VENV)/triton-%/.installed: $(READY)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) triton==$*
	touch $@
