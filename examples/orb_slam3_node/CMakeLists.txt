cmake_minimum_required(VERSION 3.18)
project(orb_slam3_node)

# The executable's Eigen instantiations replace the library's, so they must be optimized too.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(ORB_SLAM3_ROOT "" CACHE PATH "An ORB-SLAM3 checkout that has already been built")
# Eigen's alignment, and with it the layout of ORB-SLAM3's classes, depends on these flags.
set(ORB_SLAM3_ARCHITECTURE_FLAGS "-march=native" CACHE STRING "As used to build ORB-SLAM3")

find_package(ament_cmake REQUIRED)
find_package(feature_frontend_msgs REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(rclcpp REQUIRED)
find_package(Eigen3 REQUIRED)
find_package(OpenCV 4 REQUIRED)
find_package(Pangolin REQUIRED)
find_library(ORB_SLAM3_LIBRARY libORB_SLAM3.so PATHS "${ORB_SLAM3_ROOT}/lib" REQUIRED)

add_executable(orb_slam3_node orb_slam3_node.cpp)
target_compile_features(orb_slam3_node PRIVATE cxx_std_17)
target_compile_options(orb_slam3_node PRIVATE ${ORB_SLAM3_ARCHITECTURE_FLAGS})
target_include_directories(orb_slam3_node SYSTEM PRIVATE
  "${ORB_SLAM3_ROOT}"
  "${ORB_SLAM3_ROOT}/include"
  "${ORB_SLAM3_ROOT}/include/CameraModels"
  "${ORB_SLAM3_ROOT}/Thirdparty/Sophus"
  ${Pangolin_INCLUDE_DIRS})
target_link_libraries(orb_slam3_node
  ${ORB_SLAM3_LIBRARY} ${OpenCV_LIBS} ${Pangolin_LIBRARIES} Eigen3::Eigen
  rclcpp::rclcpp ${feature_frontend_msgs_TARGETS} ${geometry_msgs_TARGETS})
set_target_properties(orb_slam3_node PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS orb_slam3_node DESTINATION lib/${PROJECT_NAME})
ament_package()
