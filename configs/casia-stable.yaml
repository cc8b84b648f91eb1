# casia with msceleb-stable's batch norm.
#   vmffl train --config casia-stable data.root=DIR data.list=FILE data.exclude=TEST_PEOPLE
extends: casia
model:
  backbone: {batch_norm: feature}
