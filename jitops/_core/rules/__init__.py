"""What kernels call: scalar mathematics, and the vector and warp operations of each device."""
