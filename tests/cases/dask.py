CASES = []
_SEGMENT_OPS = "sum prod min max argmin argmax mean var logsumexp softmax".split()
TESTED_IN = {
    "dask.label": "dask/test_label.py",
    "dask.region_stats": "dask/test_regions.py",
    "dask.remove_small_regions": "dask/test_regions.py",
    "dask.nms": "dask/test_nms.py",
    "dask.moments": "dask/test_reductions.py",
    **{f"dask.segment_{name}": "dask/test_reductions.py" for name in _SEGMENT_OPS},
}
