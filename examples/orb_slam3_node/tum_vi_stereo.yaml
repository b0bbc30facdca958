%YAML:1.0
# ORB-SLAM3 settings for TUM-VI's fisheye pair, with use_depths:=true.
File.version: "1.0"

# A virtual pinhole camera, into which the node projects the rays.
Camera.type: "Rectified"
Camera1.fx: 150.0
Camera1.fy: 150.0
Camera1.cx: 320.0
Camera1.cy: 320.0
Camera.width: 640
Camera.height: 640
Camera.fps: 20
Camera.RGB: 0

Stereo.b: 0.101       # the baseline in meters
Stereo.ThDepth: 40.0  # in baselines; nearer points become landmarks from a single frame
RGBD.DepthMapFactor: 1.0

ORBextractor.nLevels: 2
ORBextractor.scaleFactor: 2.0
# Required by the parser, but unused.
ORBextractor.nFeatures: 1000
ORBextractor.iniThFAST: 20
ORBextractor.minThFAST: 7

Viewer.KeyFrameSize: 0.05
Viewer.KeyFrameLineWidth: 1.0
Viewer.GraphLineWidth: 1.0
Viewer.PointSize: 2.0
Viewer.CameraSize: 0.1
Viewer.CameraLineWidth: 2.0
Viewer.ViewpointX: 0.0
Viewer.ViewpointY: -1.0
Viewer.ViewpointZ: -4.0
Viewer.ViewpointF: 500.0
