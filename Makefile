PYTHON ?= python3
VENV ?= .venv
BIN := $(if $(filter /%,$(VENV)),,$(CURDIR)/)$(VENV)/bin
# DVC's stages call `logitbank`, so it has to be on the path.
export PATH := $(BIN):$(PATH)

.PHONY: run test quick lowest extras gpu lint setup lock

run: setup .git
	"$(BIN)/dvc" repro
	@"$(BIN)/logitbank" results

# Threads that spin while they wait would starve the other test process.
# Without bytecode, each command that a test starts would compile logitbank again.
PYTEST := OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= "$(BIN)/pytest" --numprocesses 2 --dist worksteal

test: setup
	$(PYTEST)

# A minute or two, and no network.
quick: setup
	$(PYTEST) -m "not slow and not network"

# The quick tests on the oldest releases that pyproject.toml allows, in an environment of their own.
LOWEST ?= $(CURDIR)/.venv-lowest
lowest:
	$(PYTHON) -m venv "$(LOWEST)"
	"$(LOWEST)/bin/pip" install --quiet uv
	"$(LOWEST)/bin/uv" pip install --python "$(LOWEST)" --resolution lowest-direct --upgrade --editable .
	"$(LOWEST)/bin/uv" pip install --python "$(LOWEST)" --editable ".[dev]"
	touch "$(LOWEST)/.installed"
	$(MAKE) quick VENV="$(LOWEST)"

# The encoders' tests with timm and open_clip, in an environment of their own. Those need
# torchvision, which does not import beside a `+cpu` build of torch, so this takes several gigabytes.
EXTRAS ?= $(CURDIR)/.venv-extras
extras:
	$(PYTHON) -m venv "$(EXTRAS)"
	"$(EXTRAS)/bin/pip" install --quiet --editable ".[dev,encoders]"
	"$(EXTRAS)/bin/python" -c "import open_clip, timm"
	"$(EXTRAS)/bin/pytest" $(addprefix tests/pipeline/teachers/test_,other_libraries.py every_encoder.py)

# For a GPU host that has PyTorch and transformers, and perhaps no network. It installs nothing.
gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "PyTorch finds no GPU")'
	PYTHONPATH=.typing $(PYTHON) -m pytest --noconftest -m "not network" tests/test_on_a_gpu.py
	PYTHONPATH=.typing $(PYTHON) -m logitbank.pipeline.bench.suite true

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	PYTHONPATH=.typing "$(BIN)/lint-imports" --no-cache

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "logitbank needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/pip" install --quiet --constraint requirements.lock --editable ".[dev]"
	touch "$@"

# DVC needs a repository, and a downloaded archive has none.
.git:
	git init --quiet

# Pins what is installed now. `+cpu` is dropped, so that a GPU machine gets its own build.
lock:
	"$(BIN)/pip" freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock
