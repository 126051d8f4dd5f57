"""Arrays, dispatch, compiling, threads and CUDA launches. Nothing here knows any op."""
