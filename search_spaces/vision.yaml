# For photographs, where a mirror image has the same label: flips and shifts on, other regularisers searched.
#   autotune --budget 1h --task image --data photos/ --space search_spaces/vision.yaml
flip: true
shift: true
cutout: [false, true]
label_smoothing: [true, false]
batch_size: {low: 32, high: 2048}
