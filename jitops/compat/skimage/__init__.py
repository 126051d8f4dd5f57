"""Some of scikit-image 0.26, for NumPy, CuPy, torch and JAX arrays. It does not import that."""

from jitops.compat._lacking import lacking_names as _lacking_names
from jitops.compat.skimage import measure, morphology, segmentation

__all__ = ["measure", "morphology", "segmentation"]
__getattr__ = _lacking_names(__name__, "skimage")
