"""The engine, which runs a model one layer at a time to measure, to patch and to generate.

`spans` has the data, `layers` takes it through the model, and `attention` computes the heads.
`passes`, `patches` and `generation` are the three jobs that are built on them.
"""
