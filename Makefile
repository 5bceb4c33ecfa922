# Each target makes a virtual environment of its own and installs what it needs. They take Python 3.11 or later.
#
#   make demo                          the bundled classifier on the bundled picture
#   make demo MODEL=... INPUT=...      your own; LABELS=... is optional
#   make test                          every test; ARGS="-k cache" passes options to pytest
#   make lint                          format, style, types and the direction of imports

PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo

PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
PROJECTS := pyproject.toml $(PLUGINS:%=%/pyproject.toml)
DEMO_PLUGINS := plugins/armlite_cpu $(if $(filter aarch64 arm64,$(shell uname -m)),$(filter %neon,$(PLUGINS)))
PIP := -m pip install --quiet --disable-pip-version-check

ifndef MODEL
MODEL := examples/demo/model.tflite
LABELS ?= examples/demo/labels.txt
INPUT ?= examples/demo/picture.png
else
DEMO_EXTRAS := $(if $(filter %.tflite %.circle,$(MODEL)),,$(DEMO_VENV)/extras-installed)
endif

# Quoted for the spaces in a path, which would otherwise also keep the shell from expanding ~.
path = "$(patsubst ~/%,$(HOME)/%,$(1))"

.PHONY: demo test lint clean
.PRECIOUS: %/pyvenv.cfg

demo: $(DEMO_VENV)/installed $(DEMO_EXTRAS)
	@$(DEMO_VENV)/bin/armlite explain $(call path,$(MODEL))
	@echo
	@$(DEMO_VENV)/bin/armlite bench $(call path,$(MODEL)) --seconds 0.5
	@echo
	@$(DEMO_VENV)/bin/armlite run $(call path,$(MODEL)) $(if $(INPUT),$(call path,$(INPUT))) \
		$(if $(LABELS),--labels $(call path,$(LABELS)))

# Many tests start a Python, and without bytecode each would compile armlite's source again.
test: export PYTHONDONTWRITEBYTECODE :=
test: $(VENV)/installed
	@sh scripts/system_packages.sh
	PATH="$(abspath $(VENV))/bin:$$PATH" OPENBLAS_NUM_THREADS=1 $(VENV)/bin/python -m pytest -n auto --dist worksteal $(ARGS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

clean:
	rm -rf $(VENV) $(DEMO_VENV) .mypy_cache .ruff_cache .pytest_cache .import_linter_cache

%/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "armlite needs Python 3.11 or later; name one, as in make PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -m venv $* \
		|| { rm -f $@; echo "On Debian and Ubuntu this needs: sudo apt-get install python3-venv" >&2; exit 1; }

$(VENV)/installed: $(PROJECTS) | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python $(PIP) -e ".[onnx,hub,text,dev]" $(PLUGINS:%=-e %)
	@touch $@

$(DEMO_VENV)/installed: $(PROJECTS) | $(DEMO_VENV)/pyvenv.cfg
	$(DEMO_VENV)/bin/python $(PIP) -e . $(DEMO_PLUGINS:%=-e %)
	@touch $@

$(DEMO_VENV)/extras-installed: $(DEMO_VENV)/installed
	$(DEMO_VENV)/bin/python $(PIP) -e ".[onnx,hub]"
	@touch $@
