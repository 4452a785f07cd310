"""Where models come from. Only this package knows torchvision's detector."""
