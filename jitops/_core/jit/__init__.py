"""From Python to running code: compiling, the disk cache, CPU threads and CUDA launches."""
