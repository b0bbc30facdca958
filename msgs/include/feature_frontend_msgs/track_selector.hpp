// Selects a bounded, well-distributed subset of a Features message's tracks, for a back-end that
// cannot afford all of them. Depends only on OpenCV's core module.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <unordered_set>
#include <utility>
#include <vector>

#include <opencv2/core.hpp>

namespace feature_frontend {

class TrackSelector {
 public:
  // `min_distance_px` separates each new track from the selected ones. `mask` is empty, or CV_8U
  // of the image's size; as in OpenVINS, pixels above 127 are excluded.
  explicit TrackSelector(float min_distance_px, cv::Mat mask = {})
      : min_distance_px_(min_distance_px), mask_(std::move(mask)) {}

  // Returns at most `max_track_count` rows of `message`: first the tracks that the previous call
  // selected, then new ones in the message's order, which starts with the matched keypoints.
  template <class Features>
  std::vector<size_t> select_rows(const Features& message, size_t max_track_count) {
    const auto was_selected = [&](size_t row) { return track_ids_.count(message.track_ids[row]) > 0; };
    std::vector<size_t> candidate_rows(message.track_ids.size());
    std::iota(candidate_rows.begin(), candidate_rows.end(), 0);
    std::stable_partition(candidate_rows.begin(), candidate_rows.end(), was_selected);

    std::vector<size_t> rows;
    std::vector<cv::Point2f> points;
    for (const size_t row : candidate_rows) {
      if (rows.size() == max_track_count) break;
      const cv::Point2f point(message.keypoints.at(2 * row), message.keypoints.at(2 * row + 1));
      if (!is_masked(mask_, point) && (was_selected(row) || is_isolated(point, points))) {
        rows.push_back(row);
        points.push_back(point);
      }
    }
    track_ids_.clear();
    for (const size_t row : rows) track_ids_.insert(message.track_ids[row]);
    return rows;
  }

  // Whether `mask` excludes `point`. An empty mask excludes nothing.
  static bool is_masked(const cv::Mat& mask, const cv::Point2f& point) {
    if (mask.empty()) return false;
    const cv::Point pixel(cvRound(point.x), cvRound(point.y));
    return !pixel.inside(cv::Rect({0, 0}, mask.size())) || mask.at<uint8_t>(pixel) > 127;
  }

 private:
  bool is_isolated(const cv::Point2f& point, const std::vector<cv::Point2f>& others) const {
    return std::all_of(others.begin(), others.end(), [&](const cv::Point2f& other) {
      return cv::norm(point - other) >= min_distance_px_;
    });
  }

  float min_distance_px_;
  cv::Mat mask_;
  std::unordered_set<int64_t> track_ids_;  // selected by the previous call
};

}  // namespace feature_frontend
