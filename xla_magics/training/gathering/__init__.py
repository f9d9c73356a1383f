"""`xla_magics.gather`: the cores' predictions in the data set's order."""
