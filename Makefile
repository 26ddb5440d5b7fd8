# Every target sets up .venv itself.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
HAND_MODELS := $(VENV)/hand-models
DOWNLOAD := $(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --python-version 3.11
LLAMA := $(shell grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)
# It compiles for minutes, so its wheel is kept. Delete it to build with other CMAKE_ARGS.
WHEELS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/deixis/wheels
# ONNX Runtime's two builds overwrite each other, so a .venv keeps the one that it has.
INSTALLED = $(wildcard $(VENV)/lib/*/site-packages/$(1)-*.dist-info)
ONNX_RUNTIME = $(if $(call INSTALLED,onnxruntime_gpu),cuda,$(if $(call INSTALLED,onnxruntime),cpu,$(FIRST_CHOICE)))
FIRST_CHOICE = cpu
export DEIXIS_HAND_MODELS ?= $(abspath $(HAND_MODELS))

.PHONY: setup hand-models demo test test-slow lint peers bench calibration calibration-at-size features scaling less-work fidelity memory full-size host-time fits speed-fit soak gesture demo-data demo-hands real-hands gpu-check gpu-kit

setup: $(VENV)/installed hand-models $(VENV)/tensorrt-bindings

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# All that the tests and the benchmarks need.
$(VENV)/installed: pyproject.toml | $(BIN)/python
	mkdir -p $(WHEELS)
	$(BIN)/python -m pip wheel --quiet --no-deps --find-links $(WHEELS) --wheel-dir $(WHEELS) $(LLAMA)
	$(BIN)/python -m pip install --quiet --find-links $(WHEELS) --editable ".[dev,$(ONNX_RUNTIME)]"
	touch $@ $(VENV)/installed-for-demo

# No llama.cpp, TensorRT or development tools. Python compiles the few modules that it uses as it goes.
$(VENV)/installed-for-demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[export,$(ONNX_RUNTIME)]"
	touch $@

# Google's wheel is only unpacked, so any platform's will do.
hand-models: $(HAND_MODELS)/hand_landmark_full.tflite
$(HAND_MODELS)/hand_landmark_full.tflite: | $(BIN)/python
	$(DOWNLOAD) --platform manylinux2014_x86_64 --dest $(HAND_MODELS)/wheel mediapipe==0.10.18
	$(BIN)/python -m zipfile --extract $(HAND_MODELS)/wheel/*.whl $(HAND_MODELS)/wheel
	mv $(HAND_MODELS)/wheel/mediapipe/modules/palm_detection/palm_detection_full.tflite $(HAND_MODELS)
	mv $(HAND_MODELS)/wheel/mediapipe/modules/hand_landmark/hand_landmark_full.tflite $(HAND_MODELS)
	rm -r $(HAND_MODELS)/wheel

# The tests look up the runner's names in the oldest and newest standard TensorRT. These are never installed.
$(VENV)/tensorrt-bindings: | $(VENV)/installed
	$(DOWNLOAD) --platform manylinux_2_17_x86_64 --dest $@.partial tensorrt-cu12-bindings==10.3.0
	$(DOWNLOAD) --platform manylinux_2_28_x86_64 --dest $@.partial tensorrt-cu12-bindings==11.4.0.106
	mv $@.partial $@

demo: hand-models $(VENV)/installed-for-demo
	$(BIN)/deixis demo

# One process for each core, up to four, since each holds models in memory.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow" -n logical --maxprocesses 4 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-slow: setup
	$(BIN)/pytest -m slow

# mypy and import-linter need a folder named deixis, which a link gives them.
lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/view && ln -sfn "$(CURDIR)" $(VENV)/view/deixis
	cd $(VENV)/view && ../bin/mypy --config-file deixis/pyproject.toml -p deixis
	cd $(VENV)/view && ../bin/lint-imports --no-logo --no-cache deixis/pyproject.toml

# Each peer has an environment of its own: optimum-onnx needs an older transformers.
PEER_genai := onnxruntime-genai==0.18.0 onnx onnx-ir transformers
PEER_optimum := "optimum-onnx[onnxruntime]==0.1.0"
peers: build/peers/genai/installed build/peers/optimum/installed
build/peers/%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0 $(PEER_$*)
	touch $@

bench: setup peers
	PYTHONPATH=tests $(BIN)/python benchmarks/speed.py $(VIDEO) $(ARGS)

calibration: setup peers
	PYTHONPATH=tests $(BIN)/python benchmarks/calibration.py $(CALIB) $(CLIPS) $(or $(FOLDER),build/calibration) $(ARGS)

calibration-at-size: setup
	PYTHONPATH=tests:benchmarks $(BIN)/python benchmarks/calibration_at_size.py build/calibration-at-size $(CALIB) $(ARGS)

features: setup
	$(BIN)/python benchmarks/features.py $(BUNDLE) $(VIDEO) $(ARGS)

scaling: setup
	$(BIN)/python benchmarks/scaling.py $(BUNDLE)

less-work: setup
	$(BIN)/python benchmarks/less_work.py $(BUNDLE) $(CLIPS) $(ARGS)

fidelity: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/fidelity.py $(CLIPS) $(ARGS)

memory: setup
	$(BIN)/python benchmarks/memory.py $(VIDEO) $(ARGS)

full-size: setup
	PYTHONPATH=tests:benchmarks $(BIN)/python benchmarks/full_size.py build/full-size $(ARGS)

host-time: setup
	$(BIN)/python benchmarks/host_time.py

fits: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/fits.py

speed-fit: setup
	$(BIN)/python benchmarks/speed_fit.py $(BUNDLES) $(ARGS)

soak: setup
	$(BIN)/python benchmarks/soak.py $(BUNDLE) $(VIDEO) $(ARGS)

gesture: setup
	$(BIN)/python benchmarks/gesture.py build/gesture $(ARGS)

demo-data: setup
	$(BIN)/python benchmarks/demo_data.py $(FOOTAGE) build/demo-data

demo-hands: setup
	$(BIN)/python benchmarks/demo_hands.py $(FOOTAGE) $(ADAPTER) build/demo-adapter

real-hands: setup
	$(BIN)/python benchmarks/real_hands.py $(or $(BUNDLE),build/gesture/onnx-int8) $(CLIPS)

# With BUNDLES it exports nothing, and uses the .venv that is there: a Jetson needs no torch.
# With KIT it needs no .venv and no network.
gpu-check: FIRST_CHOICE = cuda
gpu-check: $(if $(BUNDLES)$(KIT),,$(VENV)/installed)
ifdef KIT
	$(PYTHON) benchmarks/gpu_kit.py $(KIT) $(STEPS) $(ARGS)
else
	PYTHONPATH=tests $(BIN)/python benchmarks/gpu_check.py $(BUNDLES) $(ARGS)
endif

gpu-kit: $(VENV)/installed
	$(BIN)/python benchmarks/gpu_kit.py .gpu-kit pack $(ARGS)
