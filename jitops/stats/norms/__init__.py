"""The normalization layers: public functions, their one primitive, and its kernels."""
