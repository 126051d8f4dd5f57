"""Split the touching nuclei in a stained tissue section, and measure their shapes."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from skimage import color, data, filters

import jitops as jo

# Colon glands. Hematoxylin stains the nuclei blue, and DAB stains the protein FHL2 brown.
photograph = data.immunohistochemistry()
hematoxylin, _, dab = np.moveaxis(color.rgb2hed(photograph), -1, 0)
smooth = filters.gaussian(hematoxylin, sigma=1.5)
stained = smooth > filters.threshold_local(smooth, 61, offset=-0.007)

# The middle of each nucleus is a peak of the distance to the background. Flood from the peaks.
mask = jo.opening(jo.fill_holes(stained), 2)
depth = jo.distance_transform(mask)
markers, _ = jo.label(jo.local_maxima(depth, min_distance=4, threshold=0), connectivity=8)
split = jo.watershed(-depth, markers, mask=mask)
nuclei, _ = jo.relabel(jo.clear_border(jo.remove_small_regions(split, 30)))

names = ["area", "eccentricity", "solidity", "perimeter", "intensity_mean"]
table = pd.DataFrame(jo.region_stats(nuclei, dab, properties=names)).set_index("label")
print(f"{len(table)} nuclei, of which {len(jo.contacts(nuclei)['a'])} pairs touch")
print(table.head().round(3))

outlined = photograph.copy()
outlined[jo.find_boundaries(nuclei)] = (255, 255, 0)
_, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.8), layout="constrained")
left.imshow(color.label2rgb(nuclei))
left.set(title=f"{len(table)} nuclei", xticks=[], yticks=[])
middle.imshow(outlined[40:220, 40:220])
middle.set(title="A detail, with their outlines", xticks=[], yticks=[])
table.plot.scatter("area", "eccentricity", c="solidity", s=8, ax=right)
right.set(title="One row of the table each", xlabel="area (pixels)")
plt.show()
