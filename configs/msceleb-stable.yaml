# msceleb with one batch norm on the feature, without which the first steps collapse the features.
#   vmffl train --config msceleb-stable data.root=DIR data.list=FILE data.exclude=TEST_PEOPLE
extends: msceleb
model:
  backbone: {batch_norm: feature}
