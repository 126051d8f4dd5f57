"""One real job for each family of ops, on the GPU if there is one. It saves a picture."""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from skimage import data, filters

import jitops as jo

DETECTIONS = Path(__file__).resolve().parents[2] / "tests" / "data" / "detections.npz"


def pick_device():
    try:
        jo.to_device(np.zeros(1), "cuda")
    except (ImportError, RuntimeError):
        return "cpu"
    return "cuda"


def load():
    with np.load(DETECTIONS) as sets:
        boxes, scores = sets["template_coins_boxes"], sets["template_coins_scores"]
    return data.hubble_deep_field().astype(np.float32) / 255, boxes, scores


def job(device, sky, boxes, scores, calls=5):
    """Run each op so many times on `device`, report on it, and return the results on the host."""

    def timed(function, *args, **options):
        args, seconds = jo.to_device(args, device), []
        for _ in range(calls):
            start = time.perf_counter()
            result = function(*args, **options)
            if device == "cuda":
                jo.get_array_module(*args).cuda.Device().synchronize()
            seconds.append(time.perf_counter() - start)
        times = f"{1e3 * min(seconds):7.3f} ms (first {seconds[0]:.1f} s)"
        print(f"{getattr(function, '__name__', 'polynomial_decay'):17}{times:28}", end="")
        return jo.to_device(result, "cpu")

    gray = sky.mean(-1)
    labels, count = timed(jo.label, gray > filters.threshold_otsu(gray), connectivity=8)
    print(f"{count} objects in the Hubble Deep Field, {gray.shape}")

    flux = timed(jo.segment_sum, gray, labels, count + 1)
    brightest = 1 + np.argsort(-flux[1:])[:10]
    print(f"the brightest 10 give {flux[brightest].sum() / flux[1:].sum():.0%} of their light")

    marks = timed(jo.scatter_update, np.sign(np.arange(count + 1)), brightest, 2)
    print(f"marked labels {brightest[:3].tolist()} and 7 more")
    marked = timed(jo.gather, marks, labels)
    print(f"they cover {(marked == 2).sum()} pixels")

    keep = timed(jo.nms, boxes, scores, 0.3)
    print(f"{len(keep)} coins from {len(boxes)} candidate boxes")

    mean, var = timed(jo.moments, sky, (0, 1))
    print(f"RGB mean {mean.round(3)}, std {np.sqrt(var).round(3)}")
    standard = timed(jo.standardize, sky, (0, 1))
    print(f"the brightest pixel is {standard.max():.1f} std above the mean")

    schedule = jo.schedules.polynomial_decay(0.1, 2500, end=0.001, power=2, cycle=True)
    rates = timed(schedule, np.arange(10_001))
    print(f"{rates[0]:g} at step 0, {rates[-1]:g} at step 10,000")
    return {
        "count": count,
        "flux": flux,
        "marked": marked,
        "keep": keep,
        "standard": standard,
        "rates": rates,
    }


def main(picture):
    device, (sky, boxes, scores) = pick_device(), load()
    print(f"jitops {jo.__version__} on {device}, {jo.get_num_threads()} CPU threads")
    print("A first call compiles its kernels, or loads them from the disk cache.\n")
    count, _, marked, keep, standard, rates = job(device, sky, boxes, scores).values()

    figure, axes = plt.subplots(2, 2, figsize=(9, 7.5), layout="constrained")
    colours = np.array([[0, 0, 0], [0.4, 0.6, 1], [1, 0.75, 0.1]])
    axes[0, 0].imshow(colours[marked])
    axes[0, 0].set_title(f"label: {count} objects, the brightest 10 in gold")
    axes[0, 1].imshow(data.coins(), cmap="gray")
    for x1, y1, x2, y2 in boxes[keep]:
        axes[0, 1].add_patch(plt.Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color="lime"))
    axes[0, 1].set_title(f"nms: {len(keep)} of {len(boxes)} boxes")
    axes[1, 0].imshow(np.clip(standard / 5 + 0.2, 0, 1))
    axes[1, 0].set_title("standardize: each channel, -1 to 4 std")
    axes[1, 1].plot(rates)
    axes[1, 1].set(title="polynomial_decay with cycle", xlabel="step")
    for ax in axes.flat[:3]:
        ax.axis("off")
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=100)
    print(f"\nSaved {picture}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default=Path("build/main_job.png"))
    main(parser.parse_args().picture)
