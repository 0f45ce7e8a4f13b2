PYTHON ?= python3
VENV ?= .venv
BIN := $(if $(filter /%,$(VENV)),,$(CURDIR)/)$(VENV)/bin
# DVC's stages call `logitbank`, so it has to be on the path.
export PATH := $(BIN):$(PATH)

.PHONY: run test quick lint setup lock

run: setup .git
	"$(BIN)/dvc" repro
	@"$(BIN)/logitbank" results

# Threads that spin while they wait would starve the other test process.
PYTEST := OMP_WAIT_POLICY=PASSIVE "$(BIN)/pytest" --numprocesses 2 --dist worksteal

test: setup
	$(PYTEST)

# A minute or two, and no network.
quick: setup
	$(PYTEST) -m "not slow and not network"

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
