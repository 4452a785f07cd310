"""Images and video: finding them, reading them, and drawing on them."""
