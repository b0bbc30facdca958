// Runs an unpatched ORB-SLAM3 on Features messages. Include it in exactly one source file.
//
// It defines ORBextractor::operator(). The dynamic linker prefers an executable's symbols to a
// shared library's, so libORB_SLAM3.so calls this definition instead of its own.
#pragma once

#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include <System.h>  // ORB-SLAM3

#include "feature_frontend_msgs/orb_slam.hpp"

namespace feature_frontend {
namespace detail {

// The next result of ORBextractor::operator(). In monocular and RGB-D modes, ORB-SLAM3 calls it
// once per frame, on the caller's thread.
inline thread_local std::optional<OrbFeatures> pending_features;

// Calls `track(blank_image)`, which must run ORB-SLAM3 on one frame, with the message's features.
template <class Features, class TrackFunction>
auto track_with_features(const Features& message, TrackFunction track) {
  pending_features = to_orb(message);
  const cv::Mat blank_image = cv::Mat::zeros(message.image_height, message.image_width, CV_8U);
  const double stamp_s = message.header.stamp.sec + 1e-9 * message.header.stamp.nanosec;
  const auto camera_from_world = track(blank_image, stamp_s);
  if (pending_features) {
    throw std::runtime_error(
        "ORB-SLAM3 ran its own extractor; link it as a shared library that was built without "
        "-Bsymbolic or -Bsymbolic-functions");
  }
  return camera_from_world;
}

}  // namespace detail

// Tracks one frame in a MONOCULAR system and returns its world-to-camera transform.
// Throws std::invalid_argument without binary descriptors, and std::runtime_error if the library
// did not call the extractor below.
template <class Features>
auto track_monocular(ORB_SLAM3::System& system, const Features& message) {
  return detail::track_with_features(message, [&](const cv::Mat& image, double stamp_s) {
    return system.TrackMonocular(image, stamp_s);
  });
}

// The same for an RGBD system, with the depths that the node took from a stereo or a depth camera.
template <class Features>
auto track_with_depths(ORB_SLAM3::System& system, const Features& message) {
  return detail::track_with_features(message, [&](const cv::Mat& image, double stamp_s) {
    return system.TrackRGBD(image, to_depth_image(message), stamp_s);
  });
}

}  // namespace feature_frontend

// Returns the number of keypoints outside the stereo overlap, which only stereo modes read.
__attribute__((visibility("default"))) int ORB_SLAM3::ORBextractor::operator()(
    cv::InputArray /*image*/, cv::InputArray /*mask*/, std::vector<cv::KeyPoint>& keypoints,
    cv::OutputArray descriptors, std::vector<int>& /*overlap_columns*/) {
  auto features = std::exchange(feature_frontend::detail::pending_features, std::nullopt);
  if (!features) {
    throw std::logic_error("no pending features; call track_monocular or track_with_depths");
  }
  keypoints = std::move(features->keypoints);
  features->descriptors.copyTo(descriptors);
  return static_cast<int>(keypoints.size());
}
