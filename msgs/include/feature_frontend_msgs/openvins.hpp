// Runs an unpatched OpenVINS on the tracks of Features messages, in place of its KLT tracker.
#pragma once

#include <cmath>
#include <deque>
#include <limits>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

// OpenVINS
#include <core/VioManager.h>
#include <feat/FeatureDatabase.h>
#include <init/InertialInitializer.h>
#include <state/State.h>
#include <track/TrackBase.h>
#include <update/UpdaterZeroVelocity.h>

#include "feature_frontend_msgs/msg/features.hpp"
#include "feature_frontend_msgs/track_selector.hpp"

namespace feature_frontend {

// An OpenVINS tracker that copies its observations from a Features message.
class OpenVinsTracker : public ov_core::TrackBase {
 public:
  using Features = feature_frontend_msgs::msg::Features;

  OpenVinsTracker(const ov_msckf::VioManagerOptions& options, int max_track_count)
      : TrackBase(options.camera_intrinsics, max_track_count, options.state_options.max_aruco_features,
                  options.use_stereo, HistogramMethod::NONE),
        selector_(options.min_px_dist, options.use_mask ? options.masks.at(0) : cv::Mat()) {}

  // Sets the message that the next `feed_new_camera` reads.
  void set_message(Features message) { message_ = std::move(message); }

  // Adds the selected tracks to the feature database. Both cameras share a track's id.
  void feed_new_camera(const ov_core::CameraData& frame) override {
    const std::vector<size_t> rows = selector_.select_rows(message_, num_features);
    const std::lock_guard<std::mutex> lock(mtx_last_vars);
    for (size_t camera_id = 0; camera_id < frame.sensor_ids.size(); ++camera_id) {
      img_last[camera_id] = frame.images.at(camera_id);
      img_mask_last[camera_id] = frame.masks.at(camera_id);
      pts_last[camera_id].clear();
      ids_last[camera_id].clear();
      const auto& keypoints = camera_id == 0 ? message_.keypoints : message_.right_keypoints;
      if (keypoints.empty()) continue;  // The frame has no right image.
      for (const size_t row : rows) {
        const cv::Point2f point(keypoints.at(2 * row), keypoints.at(2 * row + 1));
        if (std::isnan(point.x) || TrackSelector::is_masked(frame.masks[camera_id], point)) continue;
        // Ids below `currid` are reserved for ArUco tags.
        const size_t feature_id = currid + message_.track_ids[row];
        const cv::Point2f normalized = camera_calib.at(camera_id)->undistort_cv(point);
        database->update_feature(feature_id, frame.timestamp, camera_id, point.x, point.y,
                                 normalized.x, normalized.y);
        pts_last[camera_id].emplace_back(point, /*size=*/1.f);
        ids_last[camera_id].push_back(feature_id);
      }
    }
  }

 private:
  TrackSelector selector_;
  Features message_;
};

// A VioManager whose camera input is Features messages. Calls must not overlap.
class OpenVinsManager : public ov_msckf::VioManager {
 public:
  using Features = OpenVinsTracker::Features;

  // Throws std::invalid_argument for options that need the images or more than two cameras.
  explicit OpenVinsManager(ov_msckf::VioManagerOptions& options) : VioManager(options) {
    if (params.state_options.num_cameras > 2 || params.use_aruco || params.downsample_cameras) {
      throw std::invalid_argument("set max_cameras to 1 or 2, and use_aruco and downsample_cameras to false");
    }
    tracker_ = std::make_shared<OpenVinsTracker>(params, trackFEATS->get_num_features());
    trackFEATS = tracker_;

    // These two still refer to the replaced tracker's database.
    const auto database = tracker_->get_feature_database();
    initializer = std::make_shared<ov_init::InertialInitializer>(params.init_options, database);
    if (params.try_zupt) {
      updaterZUPT = std::make_shared<ov_msckf::UpdaterZeroVelocity>(
          params.zupt_options, params.imu_noises, database, propagator, params.gravity_mag,
          params.zupt_max_velocity, params.zupt_noise_multiplier, params.zupt_max_disparity);
    }

    // OpenVINS needs the images only for their size and its visualization.
    for (int camera_id = 0; camera_id < params.state_options.num_cameras; ++camera_id) {
      const auto& camera = params.camera_intrinsics.at(camera_id);
      const cv::Mat blank_image = cv::Mat::zeros(camera->h(), camera->w(), CV_8U);
      frame_.sensor_ids.push_back(camera_id);
      frame_.images.push_back(blank_image);
      frame_.masks.push_back(params.use_mask ? params.masks.at(camera_id) : blank_image);
    }
  }

  // Use this instead of `feed_measurement_imu`.
  void add_imu_sample(const ov_core::ImuData& sample) {
    feed_measurement_imu(sample);
    latest_imu_stamp_s_ = sample.timestamp;
  }

  // Queues a frame, unless it follows the previous one by less than 1 / `track_frequency`.
  // Throws std::invalid_argument if its image size differs from the calibration's.
  void add_frame(Features message) {
    const cv::Size size(message.image_width, message.image_height);
    const cv::Size expected_size = frame_.images[0].size();
    if (size != expected_size) {
      throw std::invalid_argument(cv::format("the image is %dx%d but cam0's resolution is %dx%d", size.width,
                                             size.height, expected_size.width, expected_size.height));
    }
    const double stamp_s = get_stamp_s(message);
    if (stamp_s < latest_frame_stamp_s_ + 1 / params.track_frequency) return;
    latest_frame_stamp_s_ = stamp_s;
    if (frame_queue_.size() == kMaxQueuedFrames) {
      PRINT_WARNING("dropped a frame that no IMU sample follows; check the IMU's topic and clock\n");
      frame_queue_.pop_front();
    }
    frame_queue_.push_back(std::move(message));
  }

  // Updates the filter with the oldest queued frame, if an IMU sample follows that frame.
  // Returns whether it did. Call it until it returns false, after each frame and each IMU sample.
  bool process_next_frame() {
    if (frame_queue_.empty()) return false;
    frame_.timestamp = get_stamp_s(frame_queue_.front());
    const double camera_to_imu_offset_s = state->_calib_dt_CAMtoIMU->value()(0);
    if (frame_.timestamp + camera_to_imu_offset_s >= latest_imu_stamp_s_) return false;
    tracker_->set_message(std::move(frame_queue_.front()));
    frame_queue_.pop_front();
    feed_measurement_camera(frame_);
    return true;
  }

 private:
  static constexpr size_t kMaxQueuedFrames = 100;

  static double get_stamp_s(const Features& message) {
    return message.header.stamp.sec + 1e-9 * message.header.stamp.nanosec;
  }

  std::shared_ptr<OpenVinsTracker> tracker_;
  ov_core::CameraData frame_;
  std::deque<Features> frame_queue_;
  double latest_imu_stamp_s_ = -std::numeric_limits<double>::infinity();
  double latest_frame_stamp_s_ = -std::numeric_limits<double>::infinity();
};

}  // namespace feature_frontend
