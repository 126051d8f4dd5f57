"""`label` against SciPy, and against labeling in memory for what SciPy lacks."""

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

import jitops as jo
import jitops.dask as jd
from tests.dask.common import assert_same, blobs, computed, never_computed, scattered


def check(image, lazy, *structure, **options):
    got = computed(jd.label(lazy, *structure, **options))
    assert_same(got, jo.label(image, *structure, **options))
    return got


@pytest.mark.parametrize("shape", [(40,), (13, 17), (7, 8, 9), (4, 3, 5, 4)], ids=str)
def test_any_chunks_and_connectivity_give_scipys_numbers(shape, rng):
    for rank in range(1, len(shape) + 1):
        for density in (0.1, 0.3, 0.55):
            image = rng.random(shape) < density
            want = ndimage.label(image, ndimage.generate_binary_structure(len(shape), rank))
            assert_same(computed(jd.label(scattered(rng, image), connectivity=rank)), want)


def test_any_structure_gives_scipys_numbers(rng):
    for _ in range(25):
        shape = rng.integers(2, 9, rng.integers(2, 4))
        structure = rng.random((3,) * len(shape)) < 0.2
        structure |= np.flip(structure)
        image = rng.random(shape) < 0.6
        want = ndimage.label(image, structure)
        assert_same(computed(jd.label(scattered(rng, image), structure)), want)


@pytest.mark.parametrize("seed", range(8))
def test_all_options_together(seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        image = rng.integers(0, 3, rng.integers(1, 7, rng.integers(1, 5)), np.uint8)
        axes = rng.permutation(image.ndim)[: rng.integers(1, image.ndim + 1)].tolist()
        structure = rng.random((3,) * len(axes)) < 0.3
        check(
            image,
            scattered(rng, image, 3),
            structure | np.flip(structure),
            by_value=rng.random() < 0.6,
            background=[0, 1, None][rng.integers(3)],
            wrap=(rng.random(len(axes)) < 0.5).tolist(),
            axes=axes,
        )


@pytest.mark.parametrize("ndim", [2, 3])
def test_regions_that_meet_only_at_a_corner(ndim):
    image = np.zeros((4,) * ndim, bool)
    image[(np.arange(4),) * ndim] = True
    for flipped in (image, image[::-1], image[..., ::-1]):
        assert check(flipped, da.from_array(flipped, 2), connectivity=ndim)[1] == 1
        assert check(flipped, da.from_array(flipped, 2), connectivity=ndim - 1)[1] == 4


@pytest.mark.parametrize("chunks", [1, 2, (4, 2), 4])
def test_wrapping_joins_opposite_corners(chunks):
    image = np.zeros((4, 4), bool)
    image[0, 0] = image[3, 3] = True
    lazy = da.from_array(image, chunks)
    assert check(image, lazy, connectivity=8, wrap=True)[1] == 1
    assert check(image, lazy, connectivity=8, wrap=(True, False))[1] == 2


def test_a_serpentine_through_every_chunk():
    image = np.zeros((31, 33), bool)
    image[:, ::2] = image[0, 1::4] = image[-1, 3::4] = True
    assert check(image, da.from_array(image, 4))[1] == 1


def test_more_pieces_than_a_narrow_face_holds(rng):
    image = rng.random((700, 1500)) < 0.3
    got = computed(jd.label(da.from_array(image, (699, 1400))), "threads")
    assert got[1] > 2**17
    assert_same(got, ndimage.label(image))


@pytest.mark.parametrize("dtype", ["f2", ">f4"])
@pytest.mark.parametrize("background", [0, np.nan, None])
def test_nan_and_signed_zeros_at_seams(dtype, background, rng):
    image = rng.choice([0.0, -0.0, 1.5, np.nan], (9, 9)).astype(dtype)
    check(image, da.from_array(image, 3), by_value=True, background=background)


def test_a_mask_with_no_background_keeps_its_two_values_apart():
    image = np.array([0, 0, 1, 1, 1, 0], bool)
    labels, _ = check(image, da.from_array(image, 2), by_value=True, background=None)
    assert labels.tolist() == [1, 1, 2, 2, 2, 3]


@pytest.mark.huge
def test_positions_beyond_32_bits():
    image = da.zeros((2049, 1024, 1024), bool, chunks=(256, 256, 256))
    image[0, 0, 0] = image[-1, -1, -1] = True
    labels, count = jd.label(image)
    got = computed([labels[0, 0, 0], labels[-1, -1, -1], count])
    assert got == [1, 2, 2]


def test_fortran_ordered_chunks(rng):
    image = blobs(rng, (12, 14, 16))
    lazy = da.from_array(image, (5, 6, 7)).map_blocks(np.asfortranarray)
    assert_same(computed(jd.label(lazy)), ndimage.label(image))


@pytest.mark.parametrize(
    ("shape", "axes"), [((), None), ((0, 4), None), ((3, 0), 1), ((0, 3), 1), ((2, 3), ())], ids=str
)
def test_degenerate_shapes(shape, axes):
    image = np.ones(shape, bool)
    check(image, da.from_array(image, 2), axes=axes)


def test_empty_chunks_and_no_foreground():
    image = np.array([1, 1, 0, 1], bool)
    check(image, da.from_array(image, ((0, 1, 0, 3, 0),)))
    check(np.zeros((4, 4), bool), da.zeros((4, 4), bool, chunks=2), wrap=True)


def test_the_dtype_follows_the_number_of_elements():
    def dtype_of(shape, **options):
        return jd.label(never_computed(shape, bool, 2**30), **options)[0].dtype

    assert dtype_of((2**31 - 1,)) == dtype_of((2**16, 2**16), axes=1) == np.int32
    assert dtype_of((2**31,)) == np.int64


def test_a_chosen_dtype_must_hold_the_regions_but_not_the_pieces():
    image = np.zeros((4, 512), bool)
    image[:, ::2] = True
    check(image[:, :-2], da.from_array(image[:, :-2], (1, 100)), dtype=np.uint8)
    labels, _ = jd.label(da.from_array(image, (1, 100)), dtype=np.uint8)
    with pytest.raises(ValueError, match="too narrow for 256 regions"):
        labels.blocks[0, 0].compute()


def test_results_of_different_options_do_not_share_tasks(rng):
    image = rng.integers(0, 3, (8, 8), np.uint8)
    choices = [{}, {"wrap": True}, {"by_value": True}, {"background": 1}, {"connectivity": 2}]
    choices += [{"axes": 0}, {"axes": 1}, {"axes": (0, 1)}, {"dtype": np.int64}]
    got = computed([jd.label(da.from_array(image, 3), **options) for options in choices])
    assert_same(got, [jo.label(image, **options) for options in choices])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"connectivity": 3}, ValueError, "connectivity"),
        ({"structure": np.ones((3, 3)), "connectivity": 1}, ValueError, "both"),
        ({"structure": np.triu(np.ones((3, 3)))}, ValueError, "symmetric"),
        ({"structure": da.ones((3, 3))}, TypeError, "structure must be in memory"),
        ({"wrap": [True]}, ValueError, "wrap"),
        ({"axes": 2}, np.exceptions.AxisError, "axes"),
        ({"by_value": "yes"}, TypeError, "by_value"),
        ({"background": "sky"}, TypeError, "background"),
        ({"dtype": float}, TypeError, "dtype"),
        ({"out": np.zeros((4, 4), int)}, TypeError, "to_zarr"),
    ],
)
def test_bad_options_raise_at_once(options, error, message):
    with pytest.raises(error, match=message):
        jd.label(never_computed((4, 4)), **options)
