"""Our own Faster R-CNN: torchvision's learned layers, and everything between them rewritten.

Shape letters used throughout:

    N  images            L  feature maps            A  anchors a cell
    H, W  height, width  K  boxes a map, before NMS R  proposals an image
    F  feature channels  C  classes, background out D  detections an image

Boxes are float32 xyxy in the resized image's pixels.
"""
