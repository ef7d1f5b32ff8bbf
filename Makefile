PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all test-gpu test-ros lint stubs

demo: .venv/installed
	$(BIN)/vlnse demo

test: .venv/installed-dev
	$(BIN)/pytest -m alone
	$(BIN)/pytest -m "not alone and not slow" -n 2 --dist loadgroup --durations 10

test-all: test
	$(BIN)/pytest -m slow

test-gpu: .venv/installed-dev
	$(BIN)/python -m benchmarks gpu

test-ros: .venv/installed-dev
	PYTHON=$(PYTHON) tests/robot/install-ros.sh .venv/ros
	VLNSE_ROS_PYTHON=$(CURDIR)/.venv/ros/bin/python $(BIN)/pytest tests/robot

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	proto/generate.sh --check

stubs:
	proto/generate.sh

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --group dev
	touch $@
