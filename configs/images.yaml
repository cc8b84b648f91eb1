# This recipe learns embeddings of images that are not faces, from a folder with one subfolder per class. It
# runs no detector, never flips an image, and measures Recall@1 and MAP@R on a fifth of the classes.
#
#   vmffl train --config images data.root=IMAGES
extends: small-data
data: {root: images, held_out_people: 0, held_out_classes: 0.2}
augment: {mirror: false, shift: 0.08, rotate: 10, zoom: 0.15, erase: 0}
model:
  crop: {template: resize, size: [32, 32], color: rgb}
  backbone: {blocks: [0, 1, 1], strided: 3, downsample: 1}
  mirror: none
validation: {untrained: true, every_epochs: 7}
