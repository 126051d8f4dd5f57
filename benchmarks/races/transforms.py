"""Under torch.compile against the same model run eagerly, and under jax.jit against a callback."""

import jitops as jo
from benchmarks.races import Heat, row
from benchmarks.transforms import jitted, model_step


def compiled(rows, training):
    return Heat(model_step(rows, training, True), {"eager": model_step(rows, training, False)})


for rows in 256, 2048:
    row(f"torch.compile, {rows:,} rows", 1, args=(rows, False))(compiled)
    row(f"torch.compile, {rows:,} rows, training", 1, args=(rows, True))(compiled)


@row("jax.jit, softmax of 16 values", 7)
def under_jit():
    import jax

    def called_back(x):
        return jax.pure_callback(jo.softmax, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    return Heat(jitted(jo.softmax), {"pure_callback": jitted(called_back)})
