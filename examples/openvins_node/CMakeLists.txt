cmake_minimum_required(VERSION 3.18)
project(openvins_node)

# The executable's Eigen instantiations replace the library's, so they must be optimized too.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(ament_cmake REQUIRED)
find_package(feature_frontend_msgs REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(rclcpp REQUIRED)
find_package(sensor_msgs REQUIRED)
find_package(Boost REQUIRED COMPONENTS filesystem)
find_package(Eigen3 REQUIRED)
find_package(OpenCV 4 REQUIRED)
# An OpenVINS that was installed without ROS. Add its prefix to CMAKE_PREFIX_PATH if necessary.
find_path(OPENVINS_INCLUDE_DIRECTORY core/VioManager.h PATH_SUFFIXES open_vins REQUIRED)
find_library(OPENVINS_LIBRARY ov_msckf_lib REQUIRED)

add_executable(openvins_node openvins_node.cpp)
target_compile_features(openvins_node PRIVATE cxx_std_17)
target_compile_definitions(openvins_node PRIVATE ROS_AVAILABLE=0)
target_include_directories(openvins_node SYSTEM PRIVATE ${OPENVINS_INCLUDE_DIRECTORY})
target_link_libraries(openvins_node
  ${OPENVINS_LIBRARY} ${OpenCV_LIBS} Boost::filesystem Eigen3::Eigen
  rclcpp::rclcpp ${feature_frontend_msgs_TARGETS} ${geometry_msgs_TARGETS} ${sensor_msgs_TARGETS})
set_target_properties(openvins_node PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS openvins_node DESTINATION lib/${PROJECT_NAME})
ament_package()
