# One camera of a CameraRig. It describes the images that were processed, rectified or not.

uint32 width
uint32 height
string model          # plumb_bob, equidistant, mei, double_sphere or eucm
float64 fx
float64 fy
float64 cx
float64 cy
float64[] distortion  # in OpenCV's order, up to 14; k1 to k4 for equidistant
float64 xi            # mei and double_sphere
float64 alpha         # double_sphere and eucm
float64 beta          # eucm

# 4 x 4, row by row, in meters: from this camera's optical frame to the first camera's.
float64[] pose        # empty if unknown
