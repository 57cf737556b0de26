# Each target installs what it needs into .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin

# Python compiles what it imports. Having pip compile everything else would add a minute.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: walker test pytest lint engine cells bytecode floors peers benchmark gpu returns suite paper

# Train Walker2d in a new folder under runs/, then score its best policy on fresh episodes.
walker: OUT := runs/walker-$(shell date +%Y%m%d-%H%M%S)
walker: .venv/has-surefoot
	$(BIN)/surefoot train Walker2d-v5 --out "$(OUT)" $(FLAGS)
	$(BIN)/surefoot eval "$(OUT)"

# On two cores, the engine compiles while pip installs, and the linters fill the tests' pauses.
test: .venv/has-surefoot
	$(MAKE) --no-print-directory --jobs 2 engine .venv/has-test cells bytecode
	$(MAKE) --no-print-directory --jobs 2 pytest lint

pytest: .venv/has-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice -n 19 $(BIN)/mypy
	$(BIN)/lint-imports

# Compile the kernels once, or each of pytest's processes would.
SHORT := "Pendulum-v1", steps=600, workers=1, verbose=False
engine: .venv/has-surefoot
	$(BIN)/python -c 'import surefoot as sf; sf.train($(SHORT)); sf.train($(SHORT), algorithm=sf.TRPO(), compile_env=False)'

cells: .venv/has-surefoot
	$(BIN)/python -c 'import surefoot as sf; sf.train($(SHORT), network=sf.Recurrent()); sf.train($(SHORT), algorithm=sf.Pathwise(replay_ratio=1))'

# Python compiles what the tests import, or each of pytest's processes would. They report any error.
bytecode: .venv/has-test
	-$(BIN)/pytest --collect-only > /dev/null

# Run the tests in a second environment, with each dependency at its lowest version. Use Python
# 3.11: the oldest versions have no wheels for later ones.
floors: .venv-floors/has-pytest
	OMP_NUM_THREADS=1 .venv-floors/bin/pytest -q $(or $(FLAGS),-n 2)

# RLtools and Rejax, for benchmarks/pendulum.py, in an environment of their own. RLtools needs a C++
# compiler, and its MKL an x86 processor.
PEERS ?= .venv/peers
peers:
	$(PYTHON) -m venv "$(PEERS)"
	"$(PEERS)/bin/python" -m pip install --quiet --no-compile "rltools[mkl]==2.2.1" rejax==0.1.3 gymnax==0.0.9

benchmark: .venv/has-test .venv/has-suite .venv/has-rsl
	$(BIN)/python benchmarks/side_by_side.py $(FLAGS)
	$(BIN)/python benchmarks/pendulum.py --peers "$(PEERS)"
	$(BIN)/python benchmarks/compiled_env.py
	$(BIN)/python benchmarks/main_job.py
	$(BIN)/python benchmarks/wide_job.py
	$(BIN)/python benchmarks/wide_job.py --scaling
	$(BIN)/python benchmarks/time_to_return.py
	$(BIN)/python benchmarks/budgets.py
	$(BIN)/python benchmarks/legged/run.py
	$(BIN)/python benchmarks/sizes.py
	$(BIN)/python benchmarks/minibatch.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/torch_engine.py
	$(BIN)/python benchmarks/switch.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/c_header.py
	$(BIN)/python benchmarks/start_up.py
	$(BIN)/python benchmarks/resume.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/agents/speed.py
	$(BIN)/python benchmarks/pathwise/speed.py

# The tests and benchmarks that need an NVIDIA GPU. It looks for one before it installs anything.
gpu:
	@nvidia-smi --list-gpus 2> /dev/null || { echo "make gpu needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	$(MAKE) --no-print-directory .venv/has-pytest .venv/has-rsl
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else f"PyTorch {torch.__version__} cannot use this GPU: install a build for its CUDA driver.")'
	$(BIN)/pytest -q -k cuda
	$(BIN)/python benchmarks/wide_job.py --device cuda
	$(BIN)/python benchmarks/torch_engine.py --device cuda

returns: .venv/has-test .venv/has-suite
	$(BIN)/python benchmarks/machine.py
	for file in benchmarks/returns/*.toml; do \
		$(BIN)/surefoot compare --config $$file --out runs/returns/$$(basename $$file .toml) $(FLAGS) || exit; \
	done
	$(BIN)/python benchmarks/hidden.py
	$(BIN)/python benchmarks/imitation.py
	$(BIN)/python benchmarks/late_rewards.py
	$(BIN)/python benchmarks/limits/run.py
	$(BIN)/python benchmarks/depot.py
	$(BIN)/python benchmarks/sets.py
	$(BIN)/python benchmarks/agents/run.py
	$(BIN)/python benchmarks/pathwise/run.py

# Run what benchmarks/suite/runs.csv lacks, and print the scores on the suite of small problems.
suite: .venv/has-suite
	$(BIN)/python benchmarks/suite/run.py $(FLAGS)

# The PPO paper's comparison takes hours. If it is stopped, repeat the command to go on.
paper: .venv/has-surefoot
	$(BIN)/python benchmarks/reproduce.py $(FLAGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Surefoot needs Python 3.11 or later: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/has-surefoot: pyproject.toml | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[$*]"
	@touch $@

# sed turns each dependency of pyproject.toml, "name[extras]>=1.2,<2", into the pin name==1.2.
.venv-floors/has-pytest: pyproject.toml
	$(PYTHON) -m venv .venv-floors
	sed -nE '/^dependencies/,/^]/ s/^ *"([A-Za-z0-9_.-]+).*>=([0-9.]+).*/\1==\2/p' pyproject.toml > .venv-floors/pins.txt
	.venv-floors/bin/python -m pip install --quiet --no-compile --constraint .venv-floors/pins.txt --editable ".[pytest]"
	@touch $@
