# Any Python 3: it only installs uv, which finds or downloads the version in .python-version.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
UV := .tools/uv/bin/uv
export UV_SYSTEM_CERTS ?= true

# The build of torch: pypi, or a value of uv's --torch-backend, such as cpu. The stamp's name keeps the last choice.
TORCH_BACKEND ?= $(or $(patsubst .venv/.installed-%,%,$(wildcard .venv/.installed-*)),pypi)
TORCH_OPTION := $(addprefix --torch-backend=,$(filter-out pypi,$(TORCH_BACKEND)))
STAMP := .venv/.installed-$(TORCH_BACKEND)

.PHONY: install demo test gpu lint

install: $(STAMP)

$(UV): constraints.txt
	$(PYTHON) -m venv --clear .tools/uv
	.tools/uv/bin/pip install --quiet --only-binary :all: --constraint constraints.txt uv

# ultralytics requires opencv-python, which needs libGL. The headless build replaces it, and needs no system library.
$(STAMP): pyproject.toml constraints.txt .python-version $(UV)
	@$(UV) python find --system $(PYTHON_VERSION) >/dev/null 2>&1 \
		|| $(UV) python install --no-bin $(PYTHON_VERSION) 2>/dev/null \
		|| { echo "Python $(PYTHON_VERSION) was not found, and uv could not download it." \
			"Install it with your package manager or conda, so that python$(PYTHON_VERSION) is on PATH." >&2; exit 2; }
	$(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv
	echo opencv-python | $(UV) pip install --python .venv --only-binary :all: --compile-bytecode --constraints constraints.txt \
		--excludes - opencv-python-headless --editable '.[search,openvino,dev]' $(TORCH_OPTION)
	touch $@

demo: install
	$(BIN)/ghostgraft demo

# The two processes fill both cores, on which the idle threads of numerical libraries would spin.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

gpu: install
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('This needs a CUDA GPU, and torch finds none.')"
	$(BIN)/pytest $$(grep -rl --include='test_*.py' cuda tests); tests=$$?; \
		$(BIN)/python benchmarks/training_speed.py $(ARGS) && exit $$tests

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	npx --yes @biomejs/biome@2.6.13 ci
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
