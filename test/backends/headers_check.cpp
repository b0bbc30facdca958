// Reads frames as text into the generated message type, and prints the headers' output for each.
// Usage: headers_check monocular|depths|pinhole|select
#include <iostream>
#include <string>

#include <feature_frontend_msgs/msg/detail/features__struct.hpp>
#include <feature_frontend_msgs/orb_slam3.hpp>
#include <feature_frontend_msgs/track_selector.hpp>

using feature_frontend_msgs::msg::Features;

template <class Vector>
void read_array(Vector& values) {
  size_t value_count = 0;
  std::cin >> value_count;
  values.clear();
  for (std::string word; values.size() < value_count && std::cin >> word;) values.push_back(std::stod(word));
}

bool read_message(Features& message) {
  std::cin >> message.header.stamp.sec >> message.header.stamp.nanosec;
  std::cin >> message.image_width >> message.image_height;
  read_array(message.keypoints);
  read_array(message.scores);
  read_array(message.binary_descriptors);
  read_array(message.depths);
  read_array(message.rays);
  read_array(message.track_ids);
  return static_cast<bool>(std::cin);
}

void print_frame(const ORB_SLAM3::RecordedFrame& frame) {
  for (size_t i = 0; i < frame.keypoints.size(); ++i) {
    const auto& keypoint = frame.keypoints[i];
    std::cout << keypoint.class_id << ' ' << keypoint.pt.x << ' ' << keypoint.pt.y << ' '
              << frame.depth_image.at<float>(keypoint.pt.y, keypoint.pt.x) << ' ' << keypoint.octave << ' '
              << keypoint.angle << ' ' << frame.stamp_s;
    for (int j = 0; j < 32; ++j) std::cout << ' ' << int(frame.descriptors.at<uchar>(i, j));
    std::cout << '\n';
  }
}

int main(int, char** argv) try {
  const std::string mode = argv[1];
  ORB_SLAM3::System system;
  cv::Mat mask = cv::Mat::zeros(480, 640, CV_8U);
  mask.colRange(600, 640) = 255;
  feature_frontend::TrackSelector selector(/*min_distance_px=*/10, mask);
  for (Features message; read_message(message);) {
    if (mode == "select") {
      for (const size_t row : selector.select_rows(message, 3)) std::cout << message.track_ids[row] << ' ';
      std::cout << '\n';
    } else if (mode == "monocular") {
      print_frame(feature_frontend::track_monocular(system, message));
    } else {
      if (mode == "pinhole") message = feature_frontend::project_to_pinhole(message, {150, 140, 400, 300, 800, 600});
      print_frame(feature_frontend::track_with_depths(system, message));
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}
