PYTHON ?= $(shell cat .python-version)
BIN := .venv/bin
UV := build/uv/bin/uv
# uv leaves it to Python to compile a module on first use. Without that cache, every process would compile torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest test-gpu benchmark docs

demo: .venv/installed
	$(BIN)/ftorch demo --out out/demo

# mypy takes one core for a minute or more, so it runs beside the tests.
test: .venv/installed-dev
	$(MAKE) --jobs 2 --output-sync --no-print-directory lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

# INTERPRETER=python uses an existing environment, and installs nothing. OPTIONS=--help lists the options.
test-gpu: $(if $(INTERPRETER),,.venv/installed-dev)
	$(or $(INTERPRETER),$(BIN)/python) -m tests.devices $(if $(DATA),--data "$(DATA)") $(OPTIONS)

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks $(OPTIONS)

docs: .venv/installed-dev
	$(BIN)/zensical build --clean

# uv installs several times faster than pip, and downloads that Python where it is missing.
$(UV):
	python3 -m venv build/uv
	build/uv/bin/pip install -q uv

.venv/created: .python-version | $(UV)
	$(UV) venv -q --clear --seed --python $(PYTHON) .venv
	touch $@

.venv/installed: pyproject.toml .venv/created | $(UV)
	$(UV) pip install -q --python $(BIN)/python -e .
	touch $@

.venv/installed-dev: pyproject.toml .venv/created | $(UV)
	$(UV) pip install -q --python $(BIN)/python -e ".[dev]"
	touch $@ .venv/installed
