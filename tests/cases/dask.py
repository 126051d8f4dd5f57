CASES = []
_SEGMENT_OPS = "sum prod min max argmin argmax mean var logsumexp softmax".split()
_FILTERS = (
    "expand_labels find_boundaries local_maxima erode dilate opening closing contacts".split()
)
_CLEANUPS = "relabel remap keep_labels keep_largest_regions clear_border fill_holes".split()
TESTED_IN = {
    "dask.find_objects": "dask/test_regions.py",
    "dask.match_labels": "dask/test_cleanup.py",
    "dask.label_overlap": "dask/test_cleanup.py",
    **{f"dask.{name}": "dask/test_windows.py" for name in _FILTERS},
    **{f"dask.{name}": "dask/test_cleanup.py" for name in _CLEANUPS},
    "dask.label": "dask/test_label.py",
    "dask.region_stats": "dask/test_regions.py",
    "dask.remove_small_regions": "dask/test_regions.py",
    "dask.nms": "dask/test_nms.py",
    "dask.moments": "dask/test_reductions.py",
    **{f"dask.segment_{name}": "dask/test_reductions.py" for name in _SEGMENT_OPS},
}
_LABELLED = [name.removeprefix("dask.") for name in TESTED_IN]
_LABELLED += ["distance_transform", "watershed"]
TESTED_IN |= {f"xarray.{name}": "xarray/test_labelled.py" for name in _LABELLED}
