# This recipe has the paper's exact settings for CASIA-WebFace (Table 9). It differs from `msceleb` in keeping
# every identity, however few images it has.
#
#   vmffl train --config casia data.root=DIR data.list=FILE data.exclude=TEST_PEOPLE
extends: msceleb
data:
  root: data/casia
  min_images: 1
