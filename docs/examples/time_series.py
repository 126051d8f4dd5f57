"""From a multi-channel time series in Zarr to stored labels and a table, never all in memory."""

import tempfile
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import xarray as xr
from dask.diagnostics import ProgressBar

import jitops.xarray as jx


def write_movie(path):
    """Nuclei, and a reporter that brightens, standing in for a microscope's recording."""
    y, x = (xr.DataArray(0.5 * np.arange(256), dims=dim, attrs={"units": "µm"}) for dim in "yx")
    time = xr.DataArray([0, 15, 30, 45], dims="time", attrs={"units": "min"})
    nuclei = (np.sin(y / 5) * np.sin(x / 5)) ** 2 + 0 * time
    movie = xr.concat([nuclei, nuclei * (1 + time / 15)], "channel").transpose("time", ...)
    movie += np.random.default_rng(0).normal(0, 0.05, movie.shape)
    movie = movie.assign_coords(time=time, channel=np.array(["dapi", "gfp"], object), y=y, x=x)
    movie = movie.astype(np.float32).chunk(time=1, channel=1, y=128, x=128)
    movie.to_dataset(name="movie").to_zarr(path, consolidated=False)


def segment_and_measure(source, target):
    """Write the labels to `target`, and return a row for each time point and cell."""
    movie = xr.open_zarr(source, consolidated=False)["movie"]
    plane = ("y", "x")
    nuclei = jx.fill_holes(movie.sel(channel="dapi", drop=True) > 0.6, axes=plane)
    labels, _ = jx.label(nuclei, axes=plane)
    labels = jx.remove_small_regions(labels, 20, axes=plane)
    cells = jx.expand_labels(labels, 2.0, spacing="coords", axes=plane)  # by 2 µm
    cells.to_dataset(name="cells").to_zarr(target, consolidated=False)

    cells = xr.open_zarr(target, consolidated=False)["cells"]
    columns = ["area", "centroid", "mean"]
    table = jx.region_stats(cells, movie, properties=columns, spacing="coords", axes=plane)
    return pd.DataFrame(dask.compute(table)[0])  # all the columns in one pass


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "movie.zarr"), Path(folder, "cells.zarr")
        write_movie(source)
        with ProgressBar():
            cells = segment_and_measure(source, target)
        print(xr.open_zarr(target, consolidated=False)["cells"])
    print(cells.head())
    print(cells.groupby("time")["mean-gfp"].agg(["size", "mean"]))
