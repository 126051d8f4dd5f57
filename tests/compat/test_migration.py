"""The tables of the manual's page on migration, read from the page itself."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage as scipy

import jitops as jo
from jitops.compat import ndimage, skimage, torchvision
from tests.regions import reference

PAGE = (Path(__file__).parents[2] / "docs/guide/migrating.rst").read_text()


def table_of(library):
    """The section's rows, each as a list of the code in each of its cells."""
    section = re.search(rf"\n{library}\n-+\n.*?list-table(.*?)\n\n\S", PAGE, re.DOTALL)[1]
    rows = [row.split("\n     -") for row in section.split("* - ")[2:]]
    return [[re.findall("``(.*?)``", cell) for cell in row] for row in rows]


def test_the_adapters_have_what_is_listed():
    def listed(library, column):
        return sorted(name for row in table_of(library) for name in row[column])

    assert listed("SciPy", 0) == sorted(ndimage.__all__)
    assert set(ndimage.__all__) < set(scipy.__all__) and f"{len(ndimage.__all__)} of the" in PAGE
    names = [f"{part}.{name}" for part in skimage.__all__ for name in vars(skimage)[part].__all__]
    assert listed("scikit-image", 0) == sorted(names)
    assert listed("torchvision", 1) == sorted(torchvision.__all__)


def same_regions(ours, theirs):
    pairs = np.unique([ours.ravel(), theirs.ravel()], axis=1)
    return pairs.shape[1] == len(set(pairs[0])) == len(set(pairs[1])) and not pairs[:, 0].any()


def pairs_of(table):
    return list(zip(table["a"].tolist(), table["b"].tolist(), strict=True))


def same_statistics(ours, theirs):
    centroids = np.stack([ours[f"centroid-{k}"] for k in range(3)], 1)
    same_areas = np.array_equal(ours["area"], theirs["voxel_counts"][1:])
    return same_areas and np.allclose(centroids, theirs["centroids"][1:])


AGREE = {
    "connected_components": same_regions,
    "largest_k": same_regions,
    "renumber": same_regions,
    "statistics": same_statistics,
    "contacts": lambda ours, theirs: dict(zip(pairs_of(ours), ours["area"], strict=True)) == theirs,
    "region_graph": lambda ours, theirs: set(pairs_of(ours)) == theirs,
    "unique": lambda ours, theirs: np.array_equal(list(ours.values()), np.array(theirs)[:, 1:]),
    "component_map": lambda ours, theirs: {0: 0} | dict(pairs_of(ours)) == theirs,
}


@pytest.mark.parametrize("library", ["cc3d", "fastremap"])
@pytest.mark.parametrize("order", "CF")
def test_the_native_calls(library, order, rng):
    module, shape = pytest.importorskip(library), (12, 13, 14)
    x = reference.patches(rng, shape, 9) * (rng.random(shape) < 0.5)
    x = np.asarray(x.astype(np.uint64) << 40, order=order)
    ids, rows = [1 << 40, 3 << 40], table_of(library)
    known = {"jo": jo, "x": x, "ids": ids, "old": ids, "new": [7, 8]}
    known["table"] = dict(zip(ids, known["new"], strict=True))
    known["parts"] = jo.label(x, by_value=True, connectivity=26)[0]
    assert len(rows) > 5
    for (theirs,), (ours,), _ in rows:
        agree = AGREE.get(theirs.partition("(")[0], np.array_equal)
        assert agree(eval(ours, known), eval(theirs, vars(module) | known)), theirs
