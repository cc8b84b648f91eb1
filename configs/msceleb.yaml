# Use this recipe to train on a large data set such as MS-Celeb-1M. It has the paper's settings plus one
# batch norm layer on the feature, which keeps the features from collapsing in the first steps.
#
#   vmffl train --config msceleb data.root=DIR data.list=FILE data.exclude=TEST_PEOPLE
extends: msceleb-exact
model:
  backbone: {batch_norm: feature}
