PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run demo test programs lint format bench dashboard tables screenshots

run: .venv/installed
	$(BIN)/prefixwatch serve $(ARGS)

demo: .venv/installed
	@$(BIN)/prefixwatch demo

# Many tests start the proxy as a process, which is quicker from bytecode, also where Python is told to write none.
test: programs
	$(BIN)/python -m compileall -q proxy
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

programs: .venv/installed-dev
	@$(BIN)/python -m tests.support.install

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: .venv/installed-dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

bench: .venv/installed-dev
	$(BIN)/python -m bench $(ARGS)

tables: .venv/installed-dev
	$(BIN)/python -m docs.generate

screenshots: programs
	$(BIN)/python -m docs.screenshots

dashboard: .venv/installed-dev
	$(BIN)/python -m deploy.grafana.generate

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	@touch $@
