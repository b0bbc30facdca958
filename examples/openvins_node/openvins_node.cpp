// A ROS 2 node that runs an unpatched OpenVINS on `features` and `imu`, and publishes the IMU's `pose`.
// See docs/backends/openvins.md.
#include <cstdlib>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>

#include <feature_frontend_msgs/openvins.hpp>
#include <geometry_msgs/msg/pose_stamped.hpp>
#include <rclcpp/rclcpp.hpp>
#include <sensor_msgs/msg/imu.hpp>

using feature_frontend_msgs::msg::Features;
using geometry_msgs::msg::PoseStamped;
using sensor_msgs::msg::Imu;

// Reads OpenVINS's estimator_config.yaml and the calibration files that it names.
ov_msckf::VioManagerOptions load_options(const std::string& config_path) {
  const auto parser = std::make_shared<ov_core::YamlParser>(config_path);
  std::string verbosity = "INFO";
  parser->parse_config("verbosity", verbosity);
  ov_core::Printer::setPrintLevel(verbosity);
  ov_msckf::VioManagerOptions options;
  options.print_and_load(parser);
  if (!parser->successful()) throw std::invalid_argument(config_path + " lacks required settings");
  return options;
}

class OpenVinsNode : public rclcpp::Node {
 public:
  OpenVinsNode() : Node("openvins") {
    auto options = load_options(declare_parameter<std::string>("config_path"));
    manager_ = std::make_unique<feature_frontend::OpenVinsManager>(options);
    publisher_ = create_publisher<PoseStamped>("pose", 100);
    features_subscription_ = create_subscription<Features>("features", 100, [this](Features::UniquePtr message) {
      manager_->add_frame(std::move(*message));
      process_frames();
    });
    imu_subscription_ = create_subscription<Imu>("imu", rclcpp::SensorDataQoS().keep_last(2000),
                                                 [this](Imu::UniquePtr message) { add_imu_sample(*message); });
  }

 private:
  void add_imu_sample(const Imu& message) {
    ov_core::ImuData sample;
    sample.timestamp = rclcpp::Time(message.header.stamp).seconds();
    sample.wm << message.angular_velocity.x, message.angular_velocity.y, message.angular_velocity.z;
    sample.am << message.linear_acceleration.x, message.linear_acceleration.y, message.linear_acceleration.z;
    manager_->add_imu_sample(sample);
    process_frames();
  }

  void process_frames() {
    while (manager_->process_next_frame()) {
      if (manager_->initialized()) publish_pose(*manager_->get_state());
    }
  }

  void publish_pose(const ov_msckf::State& state) {
    const double stamp_s = state._timestamp + state._calib_dt_CAMtoIMU->value()(0);
    const Eigen::Vector3d position = state._imu->pos();
    // The JPL global-to-IMU quaternion has the coefficients of the Hamilton IMU-to-global one.
    const Eigen::Vector4d orientation = state._imu->quat();
    PoseStamped pose;
    pose.header.stamp = rclcpp::Time(static_cast<int64_t>(stamp_s * 1e9));
    pose.header.frame_id = "global";
    pose.pose.position.set__x(position.x()).set__y(position.y()).set__z(position.z());
    pose.pose.orientation.set__x(orientation.x()).set__y(orientation.y());
    pose.pose.orientation.set__z(orientation.z()).set__w(orientation.w());
    publisher_->publish(pose);
  }

  std::unique_ptr<feature_frontend::OpenVinsManager> manager_;
  rclcpp::Publisher<PoseStamped>::SharedPtr publisher_;
  rclcpp::Subscription<Features>::SharedPtr features_subscription_;
  rclcpp::Subscription<Imu>::SharedPtr imu_subscription_;
};

int main(int argc, char** argv) {
  rclcpp::init(argc, argv);
  int exit_status = EXIT_SUCCESS;
  try {
    rclcpp::spin(std::make_shared<OpenVinsNode>());
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    exit_status = EXIT_FAILURE;
  }
  rclcpp::shutdown();
  return exit_status;
}
