// A ROS 2 node that runs an unpatched ORB-SLAM3 on `features` and publishes the camera's `pose`.
// See docs/backends/orb-slam.md.
#include <cstdlib>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>

#include <feature_frontend_msgs/msg/features.hpp>
#include <feature_frontend_msgs/orb_slam3.hpp>
#include <geometry_msgs/msg/pose_stamped.hpp>
#include <rclcpp/rclcpp.hpp>

using feature_frontend_msgs::msg::Features;
using geometry_msgs::msg::PoseStamped;

// Rejects the settings with which ORB-SLAM3 would run and give wrong poses.
void validate_settings(const cv::FileStorage& settings, bool use_depths) {
  if (settings["File.version"].string() != "1.0") {
    throw std::invalid_argument("`settings` must be an ORB-SLAM3 file with File.version: \"1.0\"");
  }
  if (settings["ORBextractor.nLevels"].real() != 2) {
    throw std::invalid_argument("set ORBextractor.nLevels to 2 and ORBextractor.scaleFactor to 2.0");
  }
  if (!settings["Camera.newWidth"].empty() || !settings["Camera.newHeight"].empty()) {
    throw std::invalid_argument("remove Camera.newWidth and Camera.newHeight; keypoints are not resized");
  }
  if (use_depths && settings["Camera.type"].string() == "KannalaBrandt8") {
    throw std::invalid_argument("with use_depths, describe a fisheye by a virtual \"Rectified\" camera");
  }
  if (use_depths && settings["RGBD.DepthMapFactor"].real() != 1) {
    throw std::invalid_argument("set RGBD.DepthMapFactor to 1.0; depths are in meters");
  }
}

class OrbSlam3Node : public rclcpp::Node {
 public:
  OrbSlam3Node() : Node("orb_slam3") {
    const auto vocabulary_path = declare_parameter<std::string>("vocabulary");
    const auto settings_path = declare_parameter<std::string>("settings");
    const bool use_viewer = declare_parameter("viewer", false);
    use_depths_ = declare_parameter("use_depths", false);
    trajectory_path_ = declare_parameter("trajectory", std::string());

    const cv::FileStorage settings(settings_path, cv::FileStorage::READ);
    if (!settings.isOpened()) throw std::invalid_argument("cannot open " + settings_path);
    validate_settings(settings, use_depths_);
    is_rectified_ = settings["Camera.type"].string() == "Rectified";
    camera_ = {settings["Camera1.fx"], settings["Camera1.fy"],   settings["Camera1.cx"],
               settings["Camera1.cy"], settings["Camera.width"], settings["Camera.height"]};

    const auto sensor = use_depths_ ? ORB_SLAM3::System::RGBD : ORB_SLAM3::System::MONOCULAR;
    system_ = std::make_unique<ORB_SLAM3::System>(vocabulary_path, settings_path, sensor, use_viewer);
    publisher_ = create_publisher<PoseStamped>("pose", 100);
    subscription_ = create_subscription<Features>(
        "features", 100, [this](Features::UniquePtr message) { track_frame(std::move(*message)); });
  }

  // Stops ORB-SLAM3 and writes the keyframe trajectory, if a path was given.
  void shut_down() {
    system_->Shutdown();
    if (!trajectory_path_.empty()) system_->SaveKeyFrameTrajectoryTUM(trajectory_path_);
  }

 private:
  void track_frame(Features message) {
    if (is_rectified_ && !message.rays.empty()) {
      message = feature_frontend::project_to_pinhole(std::move(message), camera_);
    }
    if (message.scores.empty()) return;
    const cv::Size size(message.image_width, message.image_height);
    if (size != cv::Size(camera_.width, camera_.height)) {
      throw std::invalid_argument(cv::format("the image is %dx%d but Camera.width and Camera.height are %dx%d",
                                             size.width, size.height, camera_.width, camera_.height));
    }
    if (use_depths_ && message.depths.empty()) {
      RCLCPP_WARN_THROTTLE(get_logger(), *get_clock(), 10000,
                           "a frame has no depths; the front-end needs sensor:=stereo or sensor:=rgbd");
    }
    const Sophus::SE3f camera_from_world = use_depths_ ? feature_frontend::track_with_depths(*system_, message)
                                                       : feature_frontend::track_monocular(*system_, message);
    if (system_->GetTrackingState() == ORB_SLAM3::Tracking::OK) {
      publish_pose(camera_from_world.inverse(), message.header.stamp);
    }
  }

  void publish_pose(const Sophus::SE3f& world_from_camera, const builtin_interfaces::msg::Time& stamp) {
    const Eigen::Vector3f position = world_from_camera.translation();
    const Eigen::Quaternionf orientation = world_from_camera.unit_quaternion();
    PoseStamped pose;
    pose.header.stamp = stamp;
    pose.header.frame_id = "orb_slam3_map";
    pose.pose.position.set__x(position.x()).set__y(position.y()).set__z(position.z());
    pose.pose.orientation.set__x(orientation.x()).set__y(orientation.y());
    pose.pose.orientation.set__z(orientation.z()).set__w(orientation.w());
    publisher_->publish(pose);
  }

  bool use_depths_;
  bool is_rectified_;
  feature_frontend::PinholeCamera camera_;
  std::string trajectory_path_;
  std::unique_ptr<ORB_SLAM3::System> system_;
  rclcpp::Publisher<PoseStamped>::SharedPtr publisher_;
  rclcpp::Subscription<Features>::SharedPtr subscription_;
};

int main(int argc, char** argv) {
  rclcpp::init(argc, argv);
  std::shared_ptr<OrbSlam3Node> node;
  int exit_status = EXIT_SUCCESS;
  try {
    node = std::make_shared<OrbSlam3Node>();
    rclcpp::spin(node);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    exit_status = EXIT_FAILURE;
  }
  if (node) node->shut_down();
  rclcpp::shutdown();
  // System::Shutdown does not join its threads, so destroying the System would race with them.
  std::cout.flush();
  std::quick_exit(exit_status);
}
