"""What a cell leaves behind when `--budget` stops it."""
