PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint bench eval install

demo: .venv/.local
	$(BIN)/catherd run weekly_report --team examples/support

test: .venv/.dev
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python benchmarks/peers.py $(ARGS)

eval: .venv/.dev
	$(BIN)/python evals/run.py $(ARGS)

install: .venv/.dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

# .venv/.EXTRA marks that extra as installed.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
