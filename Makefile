PYTHON ?= python3
BIN := .venv/bin

.PHONY: install analyses paper lint test test-all test-lens4 test-kvpress test-compressor bench lock

install: .venv/installed

# torch goes first, so that no other package pulls in a different build of it.
.venv/installed: requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sinklens needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' requirements.lock)
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

analyses: install
	$(BIN)/sinklens run analyses/small --out results --jobs 2 $(ARGS)

paper: install
	$(BIN)/sinklens run analyses/paper --out results/paper $(ARGS)

TESTS = -m "not slow"

# Also the slowest tests, and every tensor's shape checked against its annotation.
test-all: TESTS = --jaxtyping-packages=sinklens.analyses,sinklens.engine,sinklens.models,beartype.beartype
test-all: test test-lens4 test-kvpress test-compressor

# The main paths with TransformerLens 4, which lies apart from .venv's packages and shadows them.
LENS4 := .venv/transformer-lens-4.5.0

test-lens4: install | $(LENS4)
	PYTHONPATH=$(LENS4) SINKLENS_TEST_LENS=4 OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/models/test_lens_versions.py

$(LENS4): | install
	$(BIN)/pip install --quiet --no-deps --target $@ transformer-lens==4.5.0

# A plan for the KV cache, loaded in kvpress. That needs an older transformers than sinklens runs
# on, so its packages lie apart too, and shadow .venv's only in an interpreter that the tests start.
KVPRESS := .venv/kvpress-0.5.5

test-kvpress: install | $(KVPRESS)
	SINKLENS_TEST_KVPRESS=$(KVPRESS) OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/test_kvpress.py

$(KVPRESS): | install
	$(BIN)/pip install --quiet --no-deps --target $@ kvpress==0.5.5 transformers==5.2.0 \
		huggingface-hub==1.33.0 tokenizers==0.22.2 cachetools==5.5.2 fire==0.7.1 termcolor==3.4.0

# The recipes of a plan for precision, run in llm-compressor, whose packages lie apart likewise.
COMPRESSOR := .venv/llmcompressor-0.15.0

test-compressor: install | $(COMPRESSOR)
	SINKLENS_TEST_COMPRESSOR=$(COMPRESSOR) OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/test_compressor.py

$(COMPRESSOR): | install
	$(BIN)/pip install --quiet --no-deps --target $@ llmcompressor==0.15.0 transformers==5.21.0 \
		compressed-tensors==0.20.1 auto-round==0.16.1 loguru==0.8.0 nvidia-ml-py==13.620.70 \
		pillow==13.0.0 py-cpuinfo==9.0.0

LINT = $(BIN)/ruff check . && $(BIN)/ruff format --check . && $(BIN)/lint-imports && $(BIN)/mypy

lint: install
	$(LINT)

# Lint and types are checked beside the tests, and their output is held back until those end.
# The source is compiled first, or each interpreter that may not write bytecode would do it again.
test: install
	-@$(BIN)/python -m compileall -q src
	@log=$$(mktemp); ($(LINT)) >$$log 2>&1 & \
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal $(TESTS); tested=$$?; \
	wait $$!; linted=$$?; echo; echo "Lint and types:"; cat $$log; rm $$log; \
	[ $$tested = 0 ] || echo "The tests failed."; \
	[ $$linted = 0 ] || echo "Lint or types failed."; \
	[ $$tested = 0 ] && [ $$linted = 0 ]

bench: install | $(COMPRESSOR)
	SINKLENS_TEST_COMPRESSOR=$(COMPRESSOR) $(BIN)/python -m benchmarks $(ONLY)

# Pins what .venv holds now.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > requirements.lock
