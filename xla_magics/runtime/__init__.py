"""The code that touches torch_xla. The kernel imports only `hardware` from here."""
