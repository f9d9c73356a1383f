"""What a training loop calls: `log`, `time_is_up` and `Checkpoint`. None of it needs torch_xla."""
