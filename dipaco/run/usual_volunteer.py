"""The card and the link that defaults and estimates assume. It imports nothing, as `--help` reads it."""

USUAL_GPU_GB = 8
USUAL_GPU_TFLOPS = 15  # what a gaming card sustains
HOME_UPLOAD_MBIT = 20
COPIES_A_ROUND = 3  # on average: two holders fetch a contribution, and each holder passes one merged update on
COMFORTABLE_SHARE = 0.25  # a proposer sends more than the mean, and a contribution has a quarter of a round to arrive
