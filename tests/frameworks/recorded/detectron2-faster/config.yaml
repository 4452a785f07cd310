_BASE_: ../detectron2-base.yaml
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[16, 24], [32, 48], [64, 96], [128, 192], [256, 384]]
    OFFSET: 0.5
