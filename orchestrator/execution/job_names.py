"""The prefixes of job names. Resuming matches jobs to stored rows by name, so none of these may ever change."""

# In a search
TEACHER_PREFIX = "teacher"
BLOCK_FITTING_PREFIX = "graft"
SAMPLE_LATENCY_PREFIX = "race"
BASE_PLAN_PREFIX = "repair"
SENSITIVITY_PREFIX = "measure"
BUILD_PREFIX = "build"
HOLDOUT_PREFIX = "check"
ZOOM_PREFIX = "zoom"

# In a comparison
TRAINING_PREFIX = "train"

# In both
PROFILE_PREFIX = "probe"
LATENCY_PREFIX = "speed"
TEST_PREFIX = "test"
