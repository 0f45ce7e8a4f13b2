"""Keys, the bank, Zarr stores and HDF5 features. Nothing here imports torch."""
