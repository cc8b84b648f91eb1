# This recipe has the paper's exact settings for CASIA-WebFace (Table 9). It differs from `msceleb-exact` in
# keeping every identity, however few images it has. It stalls likewise, which `casia` avoids.
#
#   vmffl train --config casia-exact data.root=DIR data.list=FILE data.exclude=TEST_PEOPLE
extends: msceleb-exact
data:
  root: data/casia
  min_images: 1
