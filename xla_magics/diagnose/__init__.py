"""The reading of an error message, the rules that find its cause, and a diagnosis's views.

`parse` turns a text into a `Report`. A `Case` joins that to the `RunFacts` that a run knows, and
the rules in `causes` and `host_causes` judge it. The cures are in `xla_magics.advice`, whose
`explain` puts a `Diagnosis` together. All but the HTML view need only the standard library.
"""
