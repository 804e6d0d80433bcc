# Each target creates the environment it needs. `make test EXTRAS=neural` adds PyTorch to it.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=

BIN := $(VENV)/bin
DEMO := build/demo
comma := ,
installed = $(addprefix $(VENV)/installed-,$(1) $(subst $(comma), ,$(EXTRAS)))

.PHONY: demo test lint clean
.SECONDARY:

demo: $(VENV)/installed
	@mkdir -p $(DEMO)
	$(BIN)/tandemfit fit examples/flights.csv --task dest --target air_time \
		-o $(DEMO)/flights.npz --report $(DEMO)/flights.html
	$(BIN)/tandemfit predict $(DEMO)/flights.npz examples/flights_test.csv --level 90 \
		-o $(DEMO)/predictions.csv
	@head -n 4 $(DEMO)/predictions.csv
	$(BIN)/tandemfit forecast examples/departures.csv --horizon 14 --holidays US --level 80 \
		-o $(DEMO)/forecast.csv --report $(DEMO)/forecast.html
	$(BIN)/tandemfit mixed examples/growth.csv --report $(DEMO)/growth.html \
		--formula 'height ~ week * feed + (week | plant) + (1 | tray)'
	@echo "Three reports are in $(DEMO): flights.html, forecast.html and growth.html."

test: $(call installed,test)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(call installed,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

clean:
	rm -rf .venv .venv-ci build dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
