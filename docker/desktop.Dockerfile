# A desktop GPU with ROS 2 Jazzy. From the repository's root:
#   docker build -f docker/desktop.Dockerfile -t feature_frontend .
FROM ros:jazzy-ros-base
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN apt-get update && apt-get install -y --no-install-recommends python3-pip python3-opencv \
    && rm -rf /var/lib/apt/lists/*

# The TensorRT wheels bring their own CUDA libraries. OpenVINO is the fallback without a GPU.
WORKDIR /ws
COPY requirements/robot.txt /tmp/
RUN python3 -m pip install --no-cache-dir --break-system-packages --user -r /tmp/robot.txt \
    "tensorrt-cu12>=10.3" "cuda-bindings>=12.8,<12.9" openvino \
    "numpy==$(python3 -c 'import numpy; print(numpy.__version__)')"
COPY . src/feature_frontend
RUN . /opt/ros/jazzy/setup.sh && colcon build --base-paths src src/feature_frontend/msgs

ENTRYPOINT ["bash", "-c", "source /ws/install/setup.bash && exec \"$@\"", "--"]
CMD ["ros2", "launch", "feature_frontend", "frontend.launch.py"]
