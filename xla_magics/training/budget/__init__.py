"""What a cell leaves behind when `--budget` stops it.

- `stopped_state` finds the models and optimizers that only a stopped function had.
- `weight_files` writes such a model's weights to a file.
- `skipped_code` reads what the rest of the cell would have assigned, changed and saved.
"""
