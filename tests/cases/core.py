import jitops as jo

CASES = []
TESTED_IN = {
    **dict.fromkeys(["get_array_module", "to_device"], "core/calls/test_op.py"),
    **dict.fromkeys(["get_num_threads", "set_num_threads"], "core/jit/test_threads.py"),
    **dict.fromkeys(
        ["Variable", "grad", "no_grad", "stop_gradient", "value_and_grad", "vjp"],
        "autodiff/test_tape.py",
    ),
    "jvp": "autodiff/test_tangents.py",
    **dict.fromkeys(["check_grads", "primitive"], "autodiff/test_primitive.py"),
    **{f"rules.{name}": "schedules/test_schedules.py" for name in jo.schedules.rules.__all__},
    **{f"rules.{name}": "cases/losses.py" for name in jo.losses.rules.__all__},
    "elementwise": "autodiff/test_elementwise.py",
    "precompile": "test_structure.py",
}
