PYTHON ?= python3.15
BIN := .venv/bin
# A file's tests share its browser and its models. Hundreds of processes share the bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-long lint demo-model

demo: .venv/installed
	$(BIN)/blepos demo $(ARGS)

test: lint
	$(PYTEST) -n 6 -m 'not long'

test-long: .venv/installed-dev
	$(PYTEST) -n 4 -m long

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo-model: .venv/installed
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && \
	$(BIN)/blepos simulate --site models/demo/site.toml --survey "$$folder/survey.csv" && \
	$(BIN)/blepos train "$$folder/survey.csv" --site models/demo/site.toml --output models/demo/demo.model

.venv/installed: pyproject.toml
	@# venv keeps the interpreter of an existing environment, so one of another version is cleared.
	[ "$$($(BIN)/python -V 2>&1)" = "$$($(PYTHON) -V)" ] || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
