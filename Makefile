PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock
# Most of a test's time goes to starting Python, on one core, so two run at once.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal

LEARNING := Applies a convolution over an input tensor with several channels and a bias.
GRAPHS := Find the shortest path between two nodes of a directed graph with weighted edges.

.PHONY: install demo demo-upcycle test test-slow test-gpu gpu-report lint lock

install: .venv/.installed

.venv/.installed: setup.py requirements.lock
	$(PYTHON) -m venv .venv
	$(INSTALL) setuptools wheel torch
	$(INSTALL) --editable ".[test,int8,s3,server,tensorboard,wandb]"
	touch $@

.venv/.clients: .venv/.installed
	$(INSTALL) --editable ".[clients]"
	touch $@

# Two more readers of an export, for the slow tests.
.venv/transformers4: | .venv/.installed
	$(BIN)/python -m pip install --quiet --no-deps --target $@ transformers==4.57.6 tokenizers==0.22.1 huggingface-hub==0.36.0

.venv/llama.cpp: | .venv/.installed
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge 'llama.cpp=*=cpu*'

demo: install
	$(BIN)/nexa pretrain --steps 160 --out runs/demo
	$(BIN)/nexa export runs/demo --out models/demo
	$(BIN)/nexa eval runs/demo --tokens-per-domain 16384
	$(BIN)/nexa experts models/demo --layer -1 --prompt "$(LEARNING)" --prompt "$(GRAPHS)"
	$(BIN)/nexa generate models/demo --prompt "Returns the" --max-new-tokens 40 --temperature 0.7 --top-k 20

# It downloads 270 MB, and needs 10 GB of memory.
demo-upcycle: install
	$(BIN)/nexa pretrain --config upcycle --init-from HuggingFaceTB/SmolLM2-135M-Instruct --steps 24 --out runs/demo-upcycle \
		--set nexa.batch.tokens=1024 --set nexa.batch.seq_len=256 --set nexa.eval.tokens_per_domain=1024 \
		--set nexa.compile=false --set nexa.schedule.name=linear
	$(BIN)/nexa experts runs/demo-upcycle --layer -1 --prompt "$(LEARNING)" --prompt "$(GRAPHS)"
	echo "In two sentences, what is the Hamiltonian of a quantum system?" | $(BIN)/nexa chat runs/demo-upcycle --max-new-tokens 100

test: install
	$(PYTEST)

test-slow: .venv/.clients .venv/transformers4
	$(PYTEST) -m slow

test-gpu: install
	$(BIN)/pytest -q -m gpu
	$(BIN)/python benchmarks/speed.py

# make gpu-report [PARTS="mini cot"] [DATA=CORPUS] [MINUTES=8]
gpu-report:
	@PYTHON=$(PYTHON) benchmarks/gpu_report.sh $(PARTS) $(if $(DATA),--data "$(DATA)") $(if $(MINUTES),--minutes $(MINUTES))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

lock: .venv/.clients
	sed -i '2,$$d' requirements.lock
	$(BIN)/python -m pip freeze --all --exclude-editable | sed -e '/^pip==/d' -e 's/+.*//' >>requirements.lock
