"""Everything that runs an exported model. It never imports torch."""
