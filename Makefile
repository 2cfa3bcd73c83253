PYTHON ?= python3
DATA ?= data
BIN := .venv/bin

.PHONY: install demo test test-cuda check-gpu lint docs

install: .venv/installed

# mmcv and mmengine ask for opencv-python, which does not import on a server without libGL.
# The headless build is the same `cv2`, but package metadata cannot express the swap.
.venv/installed: requirements.txt setup.cfg setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e '.[dev]'
	$(BIN)/python -m pip uninstall -y opencv-python opencv-python-headless
	$(BIN)/python -m pip install --no-deps opencv-python-headless
	touch $@

demo: install
	$(BIN)/mmsmile demo

# In file order. By number of tests, the long demo would start last.
test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-cuda: install
	$(BIN)/python -m pytest -m cuda -rs

check-gpu: test-cuda
	$(BIN)/python benchmarks/speed.py $(DATA) --device cuda

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict
