# Every target does its own set-up in .venv. A sourced ROS is used where there is one.
SHELL := bash
# A sourced ROS, or a Jetson's TensorRT, fixes the Python and comes from the system's packages.
USE_SYSTEM := $(ROS_DISTRO)$(wildcard /etc/nv_tegra_release)
# rclpy, ONNX Runtime and TensorRT have no wheels for a Python newer than .python-version.
PYTHON ?= $(or $(if $(USE_SYSTEM),,$(shell command -v python$(file <.python-version))),python3)
VENV := $(CURDIR)/.venv
PIP := "$(VENV)/bin/pip" install --quiet --quiet
EDITABLE_OPTIONS := $(if $(ROS_DISTRO),--config-settings editable_mode=compat)
IN_VENV := source "$(VENV)/bin/activate" && $(if $(ROS_DISTRO),,export AMENT_PREFIX_PATH="$(VENV)" CMAKE_PREFIX_PATH="$(VENV)" &&)
IN_ROS := $(IN_VENV) source "$(VENV)/ros/install/local_setup.bash" &&
export INPUT

.PHONY: demo test lint test-gpu test-jetpack benchmark gpu-engine clean
# `make VERBOSE=1` prints the commands.
$(VERBOSE).SILENT:

demo: .venv/messages.done .venv/gtsam.done gpu-engine
	$(IN_ROS) feature-frontend demo $${INPUT:+"$$INPUT"}

test: .venv/messages.done .venv/test.done
	$(IN_ROS) ROS_PYTHON_CHECK_FIELDS=1 python -m pytest $(ARGS)

lint: .venv/test.done
	$(IN_VENV) ruff check . && ruff format --check . && mypy && lint-imports

# The GPU tests and frame times of this machine, in gpu-report.txt. Needs no torch and no ROS.
test-gpu: gpu-engine
	$(PIP) pytest
	$(IN_VENV) scripts/test_gpu.sh gpu-report.txt

# The core on JetPack 6's Python, numpy, OpenCV and TensorRT bindings, with no torch and no ROS.
test-jetpack:
	scripts/test_jetpack.sh

# Every feature through the API, the command line and the node.
benchmark: .venv/messages.done .venv/test.done
	$(IN_ROS) python scripts/benchmark_features.py $(ARGS)

# Does nothing without an NVIDIA driver.
gpu-engine: .venv/runtime.done
	$(IN_VENV) python scripts/install_gpu_engine.py

clean:
	rm -rf .venv .venv-jetpack

.venv/runtime.done: setup.py requirements/robot.txt
	echo "installing feature_frontend into .venv"
	$(PYTHON) -m venv $(if $(USE_SYSTEM),--system-site-packages) "$(VENV)"
	$(PIP) --editable . $(EDITABLE_OPTIONS)
	touch $@

.venv/gtsam.done: .venv/runtime.done
	$(PIP) --editable '.[gtsam]' $(EDITABLE_OPTIONS) || echo "no GTSAM for this machine, so no odometry"
	touch $@

.venv/test.done: .venv/runtime.done requirements/test.txt
	echo "installing the test dependencies, which include PyTorch (3 GB)"
	$(PIP) --requirement requirements/test.txt --editable '.[test]' $(EDITABLE_OPTIONS)
	# Only the bindings, whose signatures a test reads. test-jetpack has the oldest supported.
	$(PIP) --upgrade --no-deps --target "$(VENV)/tensorrt/11.5" tensorrt-cu12-bindings==11.5.0.63 || \
	  echo "no TensorRT bindings for this machine; that test is left out"
	touch $@

.venv/messages.done: .venv/runtime.done requirements/ros-wheels.txt $(wildcard msgs/*.* msgs/msg/* msgs/srv/* msgs/include/*/* requirements/tf2_msgs/*.*)
ifndef ROS_DISTRO
	echo "installing ROS 2 from wheels"
	$(PIP) --requirement requirements/ros-wheels.txt cmake
	# The wheels name include directories of the machine that built them.
	sed -i -E '/INTERFACE_INCLUDE_DIRECTORIES/ s|"/[^"]*"|""|' "$(VENV)"/share/*/cmake/*generator_pyExport.cmake
endif
	echo "building feature_frontend_msgs"
	$(IN_VENV) mkdir -p "$(VENV)/ros" && cd "$(VENV)/ros" && \
	  colcon build --base-paths "$(CURDIR)/msgs" $(if $(ROS_DISTRO),,"$(CURDIR)/requirements/tf2_msgs") \
	  --cmake-args -Wno-dev -DPython3_EXECUTABLE="$(VENV)/bin/python" \
	  >colcon.log 2>&1 || { cat "$(VENV)/ros/colcon.log"; exit 1; }
	touch $@
