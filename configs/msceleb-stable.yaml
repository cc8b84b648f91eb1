# Use this recipe to train on a large data set such as MS-Celeb-1M. It is the `msceleb` recipe plus one batch
# norm layer on the feature, which keeps the features from collapsing in the first steps.
#
#   vmffl train --config msceleb-stable data.root=DIR data.list=FILE data.exclude=TEST_PEOPLE
extends: msceleb
model:
  backbone: {batch_norm: feature}
