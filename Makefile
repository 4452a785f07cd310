# Each target makes its own virtual environment, and installs into it what it needs.
PYTHON ?= python3
OLD_PYTHON ?= python3.10
BIN = .venv/bin
DEMO = out/demo
CONDA = micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge

.PHONY: benchmark demo test test-slow lint test-triton test-jetpack test-examples test-frameworks record-frameworks

define environment
	$(1) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(2)
	touch $@
endef

.venv/dev: pyproject.toml
	$(call environment,$(PYTHON),--editable ".[dev]")

.venv/demo: pyproject.toml
	$(call environment,$(PYTHON),--editable ".[export]")
	$(BIN)/python -m pip install --quiet --editable ".[rtx]" || echo "TensorRT for RTX does not install here."

.venv/benchmark: pyproject.toml
	$(call environment,$(PYTHON),--editable ".[export]" --editable ".[openvino]" nncf)

.venv-triton/ready: pyproject.toml
	$(call environment,$(PYTHON),--editable ".[cpu]" nvidia-pytriton "numpy<2" pytest)

.venv-jetpack/ready: pyproject.toml
	$(call environment,$(OLD_PYTHON),--editable ".[cpu]" "numpy==1.26.*" "cuda-bindings<13" nvidia-cuda-nvrtc-cu12 \
		"tensorrt-cu12-bindings==10.3.0" "onnxruntime==1.20.*" pytest)

.venv-cpp/ready:
	$(CONDA) "onnxruntime-cpp=*=*cpu" "libopencv=4.*=headless*"
	touch $@

.venv-detectron2/ready:
	$(CONDA) python=3.12 "detectron2=0.6=cpu*" "pytorch=2.10.*=cpu*" "torchvision=*=cpu*"
	$(@D)/bin/python -m pip install --quiet opencv-python-headless
	touch $@

.venv-mmdetection/ready:
	$(CONDA) python=3.10 "mmcv=2.1.0=cpu*" "pytorch=2.1.*=cpu*" "torchvision=*=cpu*" "numpy<2" pip
	$(@D)/bin/python -m pip install --quiet mmdet==3.3.0 opencv-python-headless "numpy<2" "setuptools<80"
	touch $@

out/cpp/detect: .venv-cpp/ready examples/cpp/*
	cmake -S examples/cpp -B $(@D) -DCMAKE_PREFIX_PATH=$(CURDIR)/.venv-cpp \
		-DCMAKE_BUILD_RPATH=$(CURDIR)/.venv-cpp/lib -DCMAKE_EXE_LINKER_FLAGS=-L$(CURDIR)/.venv-cpp/lib \
		-DCMAKE_CXX_FLAGS="-Wall -Wextra -Werror"
	cmake --build $(@D)

examples/node/node_modules: examples/node/package.json
	cd examples/node && npm install --no-audit --no-fund
	touch $@

demo: .venv/demo
	$(BIN)/python -m frcnn.datasets.scenes $(DEMO)/photos
	$(BIN)/frcnn export demo -o $(DEMO)/demo.onnx --precision fp16 --check $(DEMO)/photos
	rm -f $(DEMO)/demo.engine
	$(BIN)/frcnn build $(DEMO)/demo.onnx -o $(DEMO)/demo.engine || echo "Going on with no engine."
	@model=demo.onnx; \
	if [ -f $(DEMO)/demo.engine ] && $(BIN)/frcnn info | grep -q "usable GPU"; then model=demo.engine; fi; \
	$(BIN)/frcnn predict $(DEMO)/$$model $(DEMO)/photos -o $(DEMO)/results.jsonl --draw $(DEMO)/pictures

benchmark: .venv/benchmark
	$(BIN)/python -m frcnn.datasets.scenes out/benchmark/photos
	$(BIN)/python -m benchmarks.compare benchmarks.models:mobilenet out/benchmark/photos \
		--name mobilenet --count 2 --results out/benchmark

test: .venv/dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-slow: .venv/dev
	$(BIN)/pytest -m slow --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

out/heads.onnx: .venv/dev $(wildcard frcnn/*/*.py frcnn/*/*/*.py)
	$(BIN)/frcnn export tests.heads.models:both -o $@ --target cpu

test-triton: .venv-triton/ready out/heads.onnx
	.venv-triton/bin/pytest tests/serving/test_triton.py

# The runtime, with no torch, on the Python, NumPy, ONNX Runtime and bindings of JetPack 6.
test-jetpack: .venv-jetpack/ready
	.venv-jetpack/bin/pytest tests/media tests/runtime tests/jobs

# Needs micromamba, CMake, a C++ compiler and Node.
test-examples: .venv/dev out/cpp/detect examples/node/node_modules
	$(BIN)/pytest -m examples tests/test_examples.py

# The real detectron2 and MMDetection, each in an environment of its own. Needs micromamba.
test-frameworks: .venv/dev .venv-detectron2/ready .venv-mmdetection/ready
	$(BIN)/pytest -m frameworks --numprocesses 2 tests/frameworks/test_real.py

record-frameworks: .venv/dev .venv-detectron2/ready .venv-mmdetection/ready
	$(BIN)/python -m tests.frameworks.record
