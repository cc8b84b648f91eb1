# This study compares ways to train through wrong labels, on the identities of LFW's peopleDevTrain that have
# five or more images. `scripts/studies/label_noise_faces.py` runs it on lists with wrong labels, and adds
# the baselines that need code of their own. Its option --tune chose the learning rates and margins.
base:
  extends: small-data
  data: {root: data/crops/lfw, include: peopleDevTrain.txt, min_images: 5, held_out_people: 0}
  augment: {shift: 0.02, rotate: 3, zoom: 0.04, erase: 0}
  model:
    crop: {template: resize, size: [28, 24]}
    backbone: {width: 8, blocks: [0, 0], strided: 2, downsample: 1}
  optim: {epochs: 30}
  validation:
    every_epochs: 1000
    benchmarks:
      - {benchmark: folder, protocol: peopleDevTest.txt}
seeds: [0, 1, 2]
variants:
  cosface: {optim: {lr: 0.3}}
  label noise: {loss: {label_noise: true, m: 0.45}, optim: {lr: 0.3}}
  sub-centers: {loss: {sub_centers: 3}}
