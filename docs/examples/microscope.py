"""Find and measure the nuclei in a stained tissue section."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from skimage import color, data, filters

import jitops as jo

# Colon glands. Hematoxylin stains the nuclei blue, and DAB stains the protein FHL2 brown.
photograph = data.immunohistochemistry()
hematoxylin, _, dab = np.moveaxis(color.rgb2hed(photograph), -1, 0)
smooth = filters.gaussian(hematoxylin, sigma=1.5)
mask = smooth > filters.threshold_local(smooth, 61, offset=-0.007)

found, count = jo.label(jo.fill_holes(mask), connectivity=8)
nuclei, kept = jo.relabel(jo.clear_border(jo.remove_small_regions(found, 40)))
table = pd.DataFrame(jo.region_stats(nuclei, dab)).set_index("label")
print(f"{len(kept)} of {count} regions are large enough and clear of the border")
print(table[["area", "centroid-0", "centroid-1", "mean", "std"]].head().round(3))

_, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.8), layout="constrained")
left.imshow(photograph)
left.set(title="Section", xticks=[], yticks=[])
middle.imshow(color.label2rgb(nuclei))
middle.set(title=f"{len(table)} regions after cleaning", xticks=[], yticks=[])
table.plot.scatter("area", "mean", s=8, ax=right)
right.set(title="One row of the table each", xlabel="area (pixels)", ylabel="mean DAB stain")
plt.show()
