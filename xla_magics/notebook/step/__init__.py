"""The phases of one `%%tpu_step`."""
