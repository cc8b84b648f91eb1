# The paper's recipe on CASIA-WebFace, all of whose people it keeps (Table 9).
#   vmffl train --config casia data.root=DIR data.list=FILE data.exclude=TEST_PEOPLE
extends: msceleb
data:
  root: data/casia
  min_images: 1
