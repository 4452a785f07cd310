"""What every other package shares: errors, safe files, stored records, the spec and boxes."""
