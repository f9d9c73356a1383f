"""The training loop's events and features. They reach a device only through an interface."""
