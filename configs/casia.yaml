# Use this recipe to train on a large data set such as CASIA-WebFace. It has the paper's settings plus one
# batch norm layer on the feature, which keeps the features from collapsing in the first steps.
#
#   vmffl train --config casia data.root=DIR data.list=FILE data.exclude=TEST_PEOPLE
extends: casia-exact
model:
  backbone: {batch_norm: feature}
