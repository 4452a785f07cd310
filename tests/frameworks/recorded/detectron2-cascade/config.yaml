_BASE_: ../detectron2-base.yaml
MODEL:
  MASK_ON: true
  RESNETS: {DEPTH: 18, RES2_OUT_CHANNELS: 64}
  ROI_HEADS: {NAME: CascadeROIHeads}
  ROI_BOX_HEAD: {CLS_AGNOSTIC_BBOX_REG: true}
