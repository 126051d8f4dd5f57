CASES = []
TESTED_IN = {
    **dict.fromkeys(
        ["state.assign_rows", "state.reset_rows", "state.check_finite"], "state/test_rows.py"
    ),
    **dict.fromkeys(["state.thin_stack_get", "state.thin_stack_set"], "state/test_thin_stack.py"),
    "state.EpisodeBuffer": "state/test_episodes.py",
    "state.FrameHistory": "state/test_history.py",
    "state.KeyValueMemory": "state/test_memory.py",
    "state.SparseMovingAverage": "state/test_average.py",
    "state.TopN": "state/test_top.py",
}
