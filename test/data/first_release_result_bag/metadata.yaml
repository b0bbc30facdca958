rosbag2_bagfile_information:
  compression_format: ''
  compression_mode: ''
  custom_data:
    feature_frontend: '{"format": 1, "version": "0.1.0", "settings": {"preset": "default",
      "extractor": "liftfeat", "matcher": "compact", "engine": "auto", "precision":
      "auto", "threads": 1, "max_keypoints": 24, "working_pixels": 600000, "min_confidence":
      0.5, "keyframe_overlap": 0.9, "keyframe_parallax": 0.1, "calibration": "", "mask":
      "", "normals": true, "sensor": "stereo", "stereo_baseline_m": 0.1, "binary_descriptors":
      true, "kept_keyframes": 0, "vocabulary": "", "imu": false, "imu_rotation": "",
      "imu_time_offset_s": 0.0}, "models": {"extractor": "33ee3af81d77d11c", "matcher":
      "c2d84fdd336241f0"}}'
  duration:
    nanoseconds: 100000000
  files:
  - duration:
      nanoseconds: 100000000
    message_count: 3
    path: first_release_result_bag.mcap
    starting_time:
      nanoseconds_since_epoch: 50000000
  message_count: 3
  relative_file_paths:
  - first_release_result_bag.mcap
  ros_distro: rosbags
  starting_time:
    nanoseconds_since_epoch: 50000000
  storage_identifier: mcap
  topics_with_message_count:
  - message_count: 3
    topic_metadata:
      name: /features
      offered_qos_profiles: ''
      serialization_format: cdr
      type: feature_frontend_msgs/msg/Features
      type_description_hash: 
        RIHS01_b6cedee75f25e82d5191fb7e45c471e99a3023563466d4f4958ac8b624bed18d
  version: 8
