"""The part that the user meets, which runs in the kernel: the extension, its magics and steps."""
