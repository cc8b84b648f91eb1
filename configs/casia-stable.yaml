# Use this recipe to train on a large data set such as CASIA-WebFace. It is the `casia` recipe plus one batch
# norm layer on the feature, which keeps the features from collapsing in the first steps.
#
#   vmffl train --config casia-stable data.root=DIR data.list=FILE data.exclude=TEST_PEOPLE
extends: casia
model:
  backbone: {batch_norm: feature}
