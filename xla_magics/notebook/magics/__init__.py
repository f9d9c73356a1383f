"""The magics. Each reads its flags, hands the work to another package, and shows the result.

A magic's docstring is its `?` help.
"""
