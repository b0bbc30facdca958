// A test double for ORB-SLAM3: only the calls that orb_slam3.hpp depends on.
#pragma once

#include <vector>

#include <opencv2/core.hpp>

namespace ORB_SLAM3 {

struct ORBextractor {
  int operator()(cv::InputArray, cv::InputArray, std::vector<cv::KeyPoint>&, cv::OutputArray, std::vector<int>&);
};

struct RecordedFrame {
  double stamp_s;
  std::vector<cv::KeyPoint> keypoints;
  cv::Mat descriptors, depth_image;
};

struct System {
  RecordedFrame TrackMonocular(const cv::Mat& image, double stamp_s);
  RecordedFrame TrackRGBD(const cv::Mat& image, const cv::Mat& depth_image, double stamp_s);
};

}  // namespace ORB_SLAM3
