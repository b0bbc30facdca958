# One frame's keypoints, tracks and matches. It stands alone: no earlier message is needed.
# Pixels are the input image's, still distorted; (0, 0) is the center of the top-left pixel.
# The calibration behind rays and depths is on the latched topic `rig`, as CameraRig.

uint8 INITIALISING=0
uint8 TRACKING=1
uint8 WEAK=2
uint8 LOST=3

std_msgs/Header header    # the image's own
uint64 frame_id           # the index among processed frames; not header.frame_id
uint32 image_width
uint32 image_height
bool is_keyframe          # later frames are matched against this one
uint8 state

# N keypoints, row by row
float32[] keypoints       # N x 2: x, y
float32[] scores          # N
uint32 descriptor_size    # D; 0 without float descriptors
float32[] descriptors     # N x D, unit length
int64[] track_ids         # N, never reused
float32[] rays            # N x 3 unit vectors in the optical frame; empty without a calibration
float32[] normals         # N x 3; empty unless enabled
uint8[] binary_descriptors  # N x 32, for Hamming distance; empty unless enabled

# From the frame's right or depth image. Empty without one; NaN for a keypoint that it lacks.
float32[] right_keypoints # N x 2
float32[] right_rays      # N x 3 in the right camera's optical frame; empty without its calibration
float32[] depths          # N: meters along the optical axis

# M matches against a keyframe
uint64 keyframe_id                      # its frame_id
builtin_interfaces/Time keyframe_stamp
int32[] match_indices                   # M x 2: index in the keyframe, index in this frame
float32[] match_confidences             # M: probability of lying within 3 px of the true position
float32[] match_sigmas_px               # M: standard deviation along each axis
float32[] match_keyframe_keypoints      # M x 2
