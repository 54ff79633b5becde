# Needs Python 3.11 or later and Rust. Everything else is installed into .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: build c demo test lint bench

## Trains a ConvNet. `make demo ARGS=FOLDER` takes a folder of IDX files instead of the digits.
demo: build .venv/demo.installed
	$(BIN)/python examples/train_images.py $(ARGS)

## Builds the extension for release, and installs the package into .venv, editable.
build: .venv/build.installed
	VIRTUAL_ENV="$(CURDIR)/.venv" $(BIN)/maturin develop --release --locked

## Builds the C library, which needs no Python. `make c PREFIX=/usr/local` installs it there.
c:
	rust/c/install "$(or $(PREFIX),target/c)"

test: build .venv/test.installed
	cargo test --locked
	$(BIN)/pytest -n auto $(ARGS)

lint: build .venv/lint.installed .venv/test.installed
	cargo fmt --all --check
	PYO3_PYTHON="$(CURDIR)/$(BIN)/python" cargo clippy --locked --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps
	cargo package --locked --allow-dirty --no-metadata --no-verify
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/stubtest --mypy-config-file pyproject.toml --allowlist .ci/stubtest-allowlist faltung._native

## Builds the manual and the API reference into out/site. Any warning fails the build.
.PHONY: docs
docs: build .venv/docs.installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

## Compares with the PyTorch of $FALTUNG_TEST_PYTORCH, or else of .venv.
bench: build
	$(BIN)/python benches/layers.py $(ARGS)
	$(BIN)/python benches/training.py $(ARGS)
	$(BIN)/python benches/import_time.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"

# One stamp for each dependency group of pyproject.toml.
.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --group $*
	touch $@
