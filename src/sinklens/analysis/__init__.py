"""The measurements. Each takes a model and returns an xarray Dataset."""
