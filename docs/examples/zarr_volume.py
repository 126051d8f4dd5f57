"""Label and measure a Zarr volume on a cluster, without ever holding it in memory."""

import tempfile
from pathlib import Path

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster, progress
from scipy import ndimage

import jitops.dask


def write_volume(path):
    """Smoothed noise, standing in for a microscope's stack."""
    noise = da.random.default_rng(0).normal(size=(128, 256, 256), chunks=128).astype(np.float32)
    noise.map_overlap(ndimage.gaussian_filter, sigma=3, depth=12, boundary="reflect").to_zarr(path)


def label_and_measure(client, source, target):
    """Write the labels to `target`, and return a row for each region."""
    volume = da.from_zarr(source)
    labels, _ = jitops.dask.label(volume > 0.04, connectivity=26)
    labels = jitops.dask.remove_small_regions(labels, 50)
    table = jitops.dask.region_stats(labels, volume, spacing=(2.0, 0.5, 0.5))

    # One call for all results, so that they share their passes over the volume.
    futures = client.compute([labels.to_zarr(target, compute=False), *table.values()])
    progress(futures)
    _, *columns = client.gather(futures)
    return pd.DataFrame(dict(zip(table, columns, strict=True)))


if __name__ == "__main__":  # worker processes import this file
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        source, target = Path(folder, "volume.zarr"), Path(folder, "labels.zarr")
        write_volume(source)
        regions = label_and_measure(client, source, target)
        section = da.from_zarr(target)[64].compute()
    print(regions.nlargest(5, "area")[["label", "area", "centroid-0", "mean", "max"]])

    _, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    left.imshow(np.ma.array(section % 20, mask=section == 0), "tab20", interpolation="nearest")
    left.set(title="One section of the labels")
    right.scatter(regions["area"], regions["max"], s=8)
    right.set(title=f"{len(regions)} regions", xscale="log", xlabel="volume", ylabel="peak")
    plt.show()
