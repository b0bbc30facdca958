#include "System.h"

namespace ORB_SLAM3 {

int ORBextractor::operator()(cv::InputArray, cv::InputArray, std::vector<cv::KeyPoint>&, cv::OutputArray,
                             std::vector<int>&) {
  return 0;
}

RecordedFrame System::TrackMonocular(const cv::Mat& image, double stamp_s) {
  return TrackRGBD(image, cv::Mat::zeros(image.size(), CV_32F), stamp_s);
}

RecordedFrame System::TrackRGBD(const cv::Mat& image, const cv::Mat& depth_image, double stamp_s) {
  RecordedFrame frame{stamp_s, {}, {}, depth_image};
  std::vector<int> overlap_columns;
  ORBextractor()(image, cv::Mat(), frame.keypoints, frame.descriptors, overlap_columns);
  return frame;
}

}  // namespace ORB_SLAM3
