// Converts a Features message to the keypoints, descriptors and depths that ORB-SLAM2 and 3 expect.
// Depends only on OpenCV's core module. The node must run with `binary_descriptors:=true`.
#pragma once

#include <cmath>
#include <cstring>
#include <stdexcept>
#include <vector>

#include <opencv2/core.hpp>

namespace feature_frontend {

struct OrbFeatures {
  std::vector<cv::KeyPoint> keypoints;  // class_id is the keypoint's row in the message
  cv::Mat descriptors;                  // CV_8U, kDescriptorBytes per row
};

// An undistorted pinhole camera. All values are in pixels.
struct PinholeCamera {
  float fx, fy, cx, cy;
  int width, height;
};

// ORB-SLAM reads patches around each keypoint without a bounds check.
constexpr float kBorderPx = 16;
constexpr int kDescriptorBytes = 32;
constexpr float kOrbPatchSizePx = 31;

// Returns the keypoints that are at least kBorderPx inside the image, with their descriptors.
// Every octave and angle is 0: the detector has one scale, and the descriptors are not steered.
// Set `ORBextractor.nLevels: 2`, so that no search by predicted scale excludes octave 0.
// Throws std::invalid_argument if the message has no binary descriptors.
template <class Features>
OrbFeatures to_orb(const Features& message) {
  const size_t keypoint_count = message.scores.size();
  if (message.keypoints.size() != 2 * keypoint_count ||
      message.binary_descriptors.size() != kDescriptorBytes * keypoint_count) {
    throw std::invalid_argument("no binary descriptors; start the node with binary_descriptors:=true");
  }
  const cv::Rect2f valid_region(kBorderPx, kBorderPx, message.image_width - 1 - 2 * kBorderPx,
                                message.image_height - 1 - 2 * kBorderPx);
  OrbFeatures orb;
  for (size_t row = 0; row < keypoint_count; ++row) {
    const cv::Point2f point(message.keypoints[2 * row], message.keypoints[2 * row + 1]);
    if (valid_region.contains(point)) {
      orb.keypoints.emplace_back(point, kOrbPatchSizePx, /*angle=*/0.f, message.scores[row],
                                 /*octave=*/0, static_cast<int>(row));
    }
  }
  orb.descriptors.create(static_cast<int>(orb.keypoints.size()), kDescriptorBytes, CV_8U);
  for (int i = 0; i < orb.descriptors.rows; ++i) {
    const auto* bytes = &message.binary_descriptors[kDescriptorBytes * orb.keypoints[i].class_id];
    std::memcpy(orb.descriptors.ptr(i), bytes, kDescriptorBytes);
  }
  return orb;
}

// Returns the CV_32F depth image for `TrackRGBD`: meters at the keypoints, and 0 elsewhere.
template <class Features>
cv::Mat to_depth_image(const Features& message) {
  cv::Mat image = cv::Mat::zeros(message.image_height, message.image_width, CV_32F);
  for (size_t row = 0; row < message.depths.size(); ++row) {
    // ORB-SLAM truncates the coordinates when it reads the image.
    const cv::Point pixel(static_cast<int>(message.keypoints.at(2 * row)),
                          static_cast<int>(message.keypoints.at(2 * row + 1)));
    if (std::isfinite(message.depths[row]) && pixel.inside(cv::Rect({0, 0}, image.size()))) {
      image.at<float>(pixel) = message.depths[row];
    }
  }
  return image;
}

// Returns the message with its rays projected into `camera`, which shares the real camera's optical
// frame, so depths stay valid. ORB-SLAM's RGB-D mode assumes a pinhole model; this adapts any other.
// Keypoints outside the field of view move to (-1, -1), where `to_orb` drops them.
// Throws std::invalid_argument if the message has no rays.
template <class Features>
Features project_to_pinhole(Features message, const PinholeCamera& camera) {
  const size_t keypoint_count = message.keypoints.size() / 2;
  if (message.rays.size() != 3 * keypoint_count) {
    throw std::invalid_argument("no rays; give the node a CameraInfo or calibration:=FILE");
  }
  const cv::Rect2f image_region(0, 0, camera.width, camera.height);
  for (size_t row = 0; row < keypoint_count; ++row) {
    const cv::Point3f ray(message.rays[3 * row], message.rays[3 * row + 1], message.rays[3 * row + 2]);
    const cv::Point2f point(camera.fx * ray.x / ray.z + camera.cx, camera.fy * ray.y / ray.z + camera.cy);
    const bool is_visible = ray.z > 0 && image_region.contains(point);
    message.keypoints[2 * row] = is_visible ? point.x : -1;
    message.keypoints[2 * row + 1] = is_visible ? point.y : -1;
  }
  message.image_width = camera.width;
  message.image_height = camera.height;
  return message;
}

}  // namespace feature_frontend
