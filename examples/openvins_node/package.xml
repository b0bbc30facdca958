<?xml version="1.0"?>
<package format="3">
  <name>openvins_node</name>
  <version>0.0.0</version>
  <description>An example node that runs OpenVINS on feature_frontend's output.</description>
  <maintainer email="maintainers@users.noreply.featurefrontend.example">feature_frontend maintainers</maintainer>
  <license>Apache-2.0</license>

  <buildtool_depend>ament_cmake</buildtool_depend>
  <depend>feature_frontend_msgs</depend>
  <depend>geometry_msgs</depend>
  <depend>rclcpp</depend>
  <depend>sensor_msgs</depend>

  <export>
    <build_type>ament_cmake</build_type>
  </export>
</package>
