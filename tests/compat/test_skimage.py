import inspect

import numpy as np
import pytest

from jitops.compat import skimage as ours
from tests.regions import reference

theirs = pytest.importorskip("skimage")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:skimage")
NAMES = [(part, name) for part in ours.__all__ for name in getattr(ours, part).__all__]


def both(name):
    (part,) = (part for part, each in NAMES if each == name)
    return (getattr(getattr(library, part), name) for library in (ours, theirs))


def check(device, name, *args, **options):
    adapter, original = both(name)
    got, want = device.call(adapter, *args, **options), original(*args, **options)
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("name", [name for _, name in NAMES])
def test_signatures(name):
    a, b = (inspect.signature(function).parameters.values() for function in both(name))
    assert [(p.name, p.kind) for p in a] == [(p.name, p.kind) for p in b]
    older = ("min_size", "area_threshold")
    assert all(p.default == q.default for p, q in zip(a, b, strict=True) if p.name not in older)


def test_label(device, rng):
    labels = reference.patches(rng, (9, 11), 2)
    check(device, "label", labels)
    check(device, "label", labels, 2, False, 1)
    check(device, "label", labels == 1)
    check(device, "label", labels == 1, background=1)


def test_cleaning(device, rng):
    mask, labels = rng.random((12, 14)) < 0.45, reference.patches(rng, (12, 14), 9)
    check(device, "remove_small_objects", mask, max_size=3)
    check(device, "remove_small_objects", mask, 3, 2)
    check(device, "remove_small_objects", labels, max_size=15)
    check(device, "remove_small_holes", mask, max_size=3)
    check(device, "clear_border", labels)
    check(device, "clear_border", labels, 1, 77)
    check(device, "clear_border", mask, mask=labels != 1)
    check(device, "expand_labels", labels * mask, 2, (1, 2))
    for mode in ("inner", "outer", "thick"):
        check(device, "find_boundaries", labels, 2, mode, 3)
    there = device.put(mask.copy())
    assert (
        ours.morphology.remove_small_holes(there, max_size=999, out=there) is there and there.all()
    )


def test_watershed(device, rng):
    image, mask = rng.random((9, 11)), rng.random((9, 11)) < 0.9
    check(device, "watershed", image)
    check(device, "watershed", image, None, 2, mask=mask)
    check(
        device,
        "watershed",
        image,
        np.int32(np.arange(99).reshape(9, 11) * (image > 0.9)),
        np.ones((3, 3)),
    )


@pytest.mark.parametrize(
    ("labels", "offset"), [(np.int32([90, 0, 5, 90]), 1), (np.uint8([9, 3]), 255)]
)
def test_relabel_sequential(device, labels, offset):
    adapter, original = both("relabel_sequential")
    (got, forward, back), want = adapter(device.put(labels), offset), original(labels, offset)
    np.testing.assert_array_equal(device.get(got), want[0], strict=True)
    np.testing.assert_array_equal(device.get(back[got]), labels, strict=True)
    np.testing.assert_array_equal(np.asarray(forward), np.asarray(want[1]), strict=True)
    assert forward(int(labels[0])) == want[0][0] and len(back) == len(want[2])


@pytest.mark.parametrize(("shape", "channels"), [((9, 11), ()), ((5, 6, 7), (2,))])
def test_regionprops_table(device, shape, channels, rng):
    labels, image = reference.patches(rng, shape) - 1, rng.random(shape + channels)
    names = "area label bbox area_bbox num_pixels centroid_local centroid_weighted_local".split()
    names += "inertia_tensor inertia_tensor_eigvals mean_intensity major_axis_length".split()
    adapter, original = both("regionprops_table")
    options = {"properties": names, "separator": "_", "spacing": (2, 0.5, 3)[: len(shape)]}
    got, want = device.call(adapter, labels, image, **options), original(labels, image, **options)
    assert list(got) == list(want)
    for name, column in want.items():
        np.testing.assert_allclose(got[name], column, 1e-9, 1e-9, err_msg=name, strict=True)


def test_what_is_lacking_raises():
    x = np.eye(3, dtype=np.int32)
    for module, name in [
        (ours, "filters"),
        (ours.measure, "regionprops"),
        (ours.morphology, "disk"),
    ]:
        with pytest.raises(AttributeError, match=f"lacks '{name}'.*skimage"):
            getattr(module, name)
    with pytest.raises(AttributeError, match="lacks the property 'moments_hu'"):
        ours.measure.regionprops_table(x, properties=["moments_hu"])
    for name, options in [
        ("watershed", {"compactness": 0.1}),
        ("watershed", {"watershed_line": True}),
        ("watershed", {"markers": 4}),
        ("watershed", {"connectivity": np.eye(3)}),
        ("find_boundaries", {"mode": "subpixel"}),
        ("regionprops_table", {"extra_properties": [np.sum]}),
    ]:
        with pytest.raises(NotImplementedError, match=next(iter(options))):
            next(both(name))(x, **options)
