import collections
import enum
import json
import os
import signal

import numpy as np
import pytest

import jitops as jo
from jitops import nn, optim
from tests.support import DATA, python_process


class Tagger(nn.Module):
    def __init__(self, seed, classes=3):
        rng = np.random.default_rng(seed)
        self.embed = nn.Embedding(5, 4, rng=rng)
        self.lstm = nn.LSTM(None, 4, 2, dropout=0.3, rng=rng)
        self.norm = nn.BatchNorm(4, channel_axis=-1, momentum=None)
        self.out = nn.Linear(None, classes, rng=rng)

    def forward(self, ids):
        return self.out(self.norm(self.lstm(self.embed(ids), lengths=[3, 2])[0]))


def new_run(seed, make=optim.Adam, device="cpu", **options):
    model = Tagger(seed, **options).to(device)
    optimizer = make(model, jo.schedules.cosine_decay(0.05, 10))
    rng = np.random.default_rng(seed)
    return {"step": 0, "rng": rng, "optimizer": optimizer, "log": jo.Summary(), "model": model}


def train(run, steps):
    for _ in range(steps):
        ids = jo.to_device(run["rng"].integers(5, size=(3, 2)), run["model"].device)
        loss = ((run["model"](ids) - 1) ** 2).mean()
        run["optimizer"].zero_grads()
        loss.backward()
        run["optimizer"].step()
        run["log"].add({"loss": loss.array})
        run["step"] += 1
    return run


def contents(value):
    """`value` as plain data on the host, for comparing."""
    if hasattr(value, "state_dict"):
        return contents(value.state_dict())
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    return np.array(jo.to_device(value, "cpu")) if hasattr(value, "shape") else value


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("make", [lambda *a: optim.SGD(*a, 0.9), optim.Adam, optim.YellowFin])
def test_a_resumed_run_equals_an_uninterrupted_one(path, make, before):
    run = train(new_run(0, make), before)
    jo.save(path, run)
    resumed = new_run(1, make)
    if not before:  # parameters that do not exist yet come from the constructor's seed
        resumed["model"] = new_run(0)["model"]
        resumed["optimizer"] = make(resumed["model"], resumed["optimizer"].lr)
    assert jo.load(path, into=resumed) is resumed
    np.testing.assert_equal(contents(train(resumed, 3)), contents(train(run, 3)))


@pytest.mark.parametrize("source, target", [("cpu", "cuda"), ("cuda", "cpu")])
def test_it_loads_on_the_other_device(path, cuda, source, target):
    run = train(new_run(0, device=source), 1)
    jo.save(path, run)
    loaded = jo.load(path, into=new_run(1, device=target))
    np.testing.assert_equal(contents(loaded), contents(run))
    assert {p.device[:3] for p in loaded["model"].parameters()} == {target[:3]}
    assert train(loaded, 1)["step"] == 2
    cuda.get(jo.load(path, device="cuda")["model"])


PLAIN = {
    "numbers": [1, -(2**100), 0.1, -0.0, float("inf"), float("nan"), True, None],
    "text": ("é/\0\ud800", ""),
    "scalars": [np.float32(0.1), np.uint8(3), np.True_],
    "arrays": [np.zeros((0, 2), "i2"), np.array(2.5, "e"), np.arange(6).reshape(2, 3).T],
    "keys": {1: np.ones(1), "1": np.ones(2), "a/b": np.ones(3), "a": {"b": np.ones(4)}},
    "..": {"": np.ones(5), "x" * 70_000: np.ones(6)},
    "empty": [{}, [], ()],
}


def test_plain_data_comes_back_as_it_was(path):
    jo.save(path, PLAIN)
    assert repr(jo.load(path)) == repr(PLAIN)
    with np.load(path, allow_pickle=False) as archive:
        assert archive["jitops_checkpoint_version"] == 1
        assert json.loads(archive["manifest"].tobytes())["type"] == "dict"
        assert all(
            archive[name].dtype != object and ".." not in name.split("/") for name in archive
        )


@pytest.mark.parametrize("name", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_generators(path, name):
    rng, other = (np.random.Generator(getattr(np.random, name)(seed)) for seed in (0, 1))
    rng.random(3, np.float32)
    jo.save(path, rng)
    draws = [each.random(3, np.float32) for each in (rng, jo.load(path), jo.load(path, other))]
    np.testing.assert_equal(draws[1:], [draws[0]] * 2)


def test_arrays_of_every_kind_load_in_place(path):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

    def arrays(value):
        x = np.full(2, value, np.float32)
        tensor = torch.tensor(x, dtype=torch.bfloat16, requires_grad=True)
        return [x.astype(">f8"), jo.Variable(x.copy()), tensor, jax.numpy.asarray(x), (x, value)]

    jo.save(path, arrays(3))
    into = arrays(0)
    held = list(into)
    jo.load(path, into)
    assert all(a is b for a, b in zip(held[:3], into, strict=False))
    assert isinstance(into[3], jax.Array) and into[4][1] == 3
    assert all((x == 3).all() for x in [*into[:4], held[4][0]])


def test_part_of_a_file_and_growing_histories(path):
    jo.save(path, {**train(new_run(0), 1), "history": {"loss": [3.0, 2.0]}})
    into = jo.load(path, {"model": Tagger(1), "history": {}})
    assert into.keys() == {"model", "history"} and into["history"] == {"loss": [3.0, 2.0]}


def test_a_missing_summary_warns_and_is_emptied(path):
    run = train(new_run(0), 1)
    jo.save(path, {key: value for key, value in run.items() if key != "log"})
    into = train(new_run(1), 2)
    with pytest.warns(UserWarning, match=r"run.npz has no entry for the Summary into\['log'\]"):
        jo.load(path, into)
    assert into["log"].means() == {} and into["step"] == 1


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda: {"model": Tagger(1, classes=4)}, r"into\['model'\]: out.weight .* \(4, None\)"),
        (lambda: {"optimizer": optim.YellowFin(Tagger(1))}, "no entry for 'tuner'"),
        (lambda: {"more": 0}, r"no entry for into\['more'\]"),
        (lambda: {"more": {"net": nn.Linear(1, 1)}}, r"no entry for into\['more'\]\['net'\]"),
        (lambda: {"step": nn.Linear(1, 1)}, "the file has int"),
        (lambda: {"rng": np.random.Generator(np.random.SFC64(0))}, "SFC64"),
        (lambda: {"extra": [np.zeros(3)]}, r"shape \(3,\)"),
        (lambda: {"extra": [np.zeros(2, int)]}, "convert to int64"),
        (lambda: {"extra": [np.zeros(2), 1]}, "2 items"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(path, change, cause, steps):
    jo.save(path, {**train(new_run(0), 1), "extra": [np.ones(2)]})
    changed = change()
    into = {k: v for k, v in train(new_run(1), steps).items() if k not in changed} | changed
    before = contents(into)
    with pytest.raises(ValueError, match=f"run.npz: .*{cause}"):
        jo.load(path, into)
    np.testing.assert_equal(contents(into), before)


def test_every_cut_and_every_flipped_byte_is_noticed_or_harmless(path):
    jo.save(path, {"w": np.arange(3.0)})
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="run.npz: it is cut short"):
            jo.load(path)
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x11]) + whole[position + 1 :])
        into = {"w": np.zeros(3)}
        try:
            assert jo.load(path, into)["w"].tolist() == [0, 1, 2]
        except ValueError as error:
            assert "run.npz" in str(error) and not into["w"].any()


def manifest(node):
    return np.frombuffer(json.dumps(node).encode(), np.uint8)


@pytest.mark.parametrize(
    "entries, cause",
    [
        ({"w": 1}, "not a jitops checkpoint"),
        ({"jitops_checkpoint_version": 2}, "version 2 is newer than 1"),
        ({"jitops_checkpoint_version": "1"}, "damaged"),
        ({"jitops_checkpoint_version": 1}, "damaged.*manifest"),
        ({"jitops_checkpoint_version": 1, "manifest": manifest({"type": "set"})}, "unknown node"),
        (
            {
                "jitops_checkpoint_version": 1,
                "manifest": manifest({"type": "array", "entry": "data"}),
                "data": np.array([{}], object),
            },
            "allow_pickle=False",
        ),
    ],
)
def test_other_archives(path, entries, cause):
    np.savez(path, **entries)
    with pytest.raises(ValueError, match=f"run.npz: .*{cause}"):
        jo.load(path)


def test_other_files(path):
    with pytest.raises(FileNotFoundError, match="run.npz"):
        jo.load(path)
    path.write_text("epoch,loss")
    with pytest.raises(ValueError, match="run.npz: it is not a jitops checkpoint"):
        jo.load(path)
    with pytest.raises(FileNotFoundError, match="run.npz"):
        jo.save(path.parent / "absent" / "run.npz", 1)
    with pytest.raises(ValueError, match="regular file"):
        jo.save(path.parent, 1)
    with pytest.raises(TypeError, match="path"):
        jo.save({"w": 1}, path)


@pytest.mark.parametrize("value", [object(), {1.5: 1}, np.array([None]), np.ma.ones(2), {1, 2}])
def test_what_cannot_be_saved_leaves_the_old_file(path, value):
    jo.save(path, "old")
    with pytest.raises(TypeError, match=r"obj\['x'\]"):
        jo.save(path, {"x": value})
    assert jo.load(path) == "old" and os.listdir(path.parent) == ["run.npz"]


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    def full(*args, **options):
        raise OSError(28, "No space left on device")

    jo.save(path, "old")
    monkeypatch.setattr(np.lib.format, "write_array", full)
    with pytest.raises(OSError, match="No space .*run.npz"):
        jo.save(path, "new")
    assert jo.load(path) == "old" and os.listdir(path.parent) == ["run.npz"]


def test_a_killed_save_leaves_the_old_file(path):
    jo.save(path, "old")
    code = """
        import sys, time
        import numpy as np
        import jitops as jo

        def stall(file, array, write=np.lib.format.write_array, **options):
            write(file, array, **options)
            if array.size == 100_000:
                print("midway", flush=True)
                time.sleep(600)

        np.lib.format.write_array = stall
        jo.save(sys.argv[1], [np.ones(100_000), np.ones(5)])
    """
    with python_process(code, path) as process:
        line = process.stdout.readline()
        process.kill()
    assert line == "midway\n" and process.returncode in (1, -getattr(signal, "SIGKILL", 0))
    assert jo.load(path) == "old"


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_a_link_and_the_file_s_mode_survive(path):
    jo.save(path, 1)
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    jo.save(link, 2)
    assert link.is_symlink() and jo.load(path) == 2 and path.stat().st_mode & 0o777 == 0o600


def test_the_version_1_file_still_loads():
    """This file is never written again: see checkpoint_v1.md beside it."""
    file = DATA / "checkpoint_v1.npz"
    model = nn.ModuleList([nn.Linear(None, 2), nn.BatchNorm(2)])
    into = {
        "model": model,
        "adam": optim.Adam(model),
        "sgd": optim.SGD(np.zeros(1), 1, 0.5),
        "yellowfin": optim.YellowFin(np.zeros(1), window=3),
        "summary": jo.Summary(),
        "rng": np.random.default_rng(),
        "plain": None,
    }
    jo.load(file, into)
    np.testing.assert_allclose(model[0].weight.array, [[0.5, 1.5, 2.5], [3.5, 4.5, 5.5]], rtol=1e-6)
    assert model[1].running_mean.tolist() == [7, 8] and model[1].num_batches_tracked == 9
    adam = into["adam"].state_dict()
    assert (adam["steps"], adam["lr"]) == (1, 0.5)
    np.testing.assert_allclose(adam["params"]["0.weight"]["mean"], 0.2, rtol=1e-6)
    assert into["sgd"].state_dict()["params"][""]["velocity"] == 3
    assert into["yellowfin"].state_dict()["window"].tolist() == [1, 4, 0]
    assert into["summary"].statistics() == {"loss": 2, "loss.std": 1}
    assert into["rng"].random() == np.random.Generator(np.random.PCG64(7)).random()
    plain = [None, True, 2**70, 0.1, "é", np.float32(1.5), (np.arange(2, dtype="i2"),), {3: "x"}]
    assert repr(into["plain"]) == repr(plain)


def test_state_objects_go_on_where_they_stopped(path, device, rng):
    def make(seed, place):
        memory = jo.state.KeyValueMemory(6, 2, 3, neighbors=2, rng=seed, device=place)
        return {"top": jo.state.TopN(6, device=place), "memory": memory}

    def advance(run, keys):
        keys = jo.to_device(keys, run["top"].device)
        run["top"].insert([1, 4], keys[0])
        run["memory"].update(keys, [0, 2])
        return run

    first, second = rng.normal(size=(2, 2, 2)).astype(np.float32)
    run = advance(make(0, "cpu"), first)
    jo.save(path, run)
    loaded = jo.load(path, make(1, device.name))
    np.testing.assert_equal(contents(loaded), contents(run))
    if device.name == "cpu":
        np.testing.assert_equal(contents(advance(loaded, second)), contents(advance(run, second)))


def test_a_generator_that_a_memory_shares_stays_shared(path):
    def make(seed):
        rng = np.random.default_rng(seed)
        return {"rng": rng, "memory": jo.state.KeyValueMemory(4, 2, 9, rng=rng)}

    def advance(run):
        for label in range(9):
            run["memory"].update(run["rng"].normal(size=(1, 2)), [label])
        return run

    run = advance(make(0))
    jo.save(path, run)
    resumed = jo.load(path, make(1))
    np.testing.assert_equal(contents(advance(resumed)), contents(advance(run)))


DTYPES = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split()


@pytest.mark.parametrize("saved", DTYPES)
def test_every_dtype_loads_into_every_other_or_is_refused(path, device, saved):
    kind = np.dtype(saved).kind
    limits = None if kind == "b" else (np.finfo if kind == "f" else np.iinfo)(saved)
    x = np.array([0, 1, limits.min, limits.max] if limits else [0, 1], saved)
    jo.save(path, [device.put(np.ones(1)), device.put(x.astype(x.dtype.newbyteorder()))])
    assert repr(jo.load(path)[1]) == repr(x)
    for dtype in map(np.dtype, DTYPES):
        into = device.put([np.zeros(1), np.zeros(x.shape, dtype)])
        with np.errstate(all="ignore"):
            want = x.astype(dtype)
        if np.isfinite(want).all() if dtype.kind == "f" else np.can_cast(saved, dtype):
            np.testing.assert_array_equal(device.get(jo.load(path, into))[1], want)
        else:
            with pytest.raises(ValueError, match=rf"into\[1\] must (convert to|fit in) {dtype}"):
                jo.load(path, into)
            assert not any(each.any() for each in device.get(into))


def test_rounding_on_loading_keeps_infinity_and_never_raises(path):
    jo.save(path, np.array([np.inf, np.nan, 1e-300]))
    with np.errstate(all="raise"):
        np.testing.assert_equal(jo.load(path, np.ones(3, np.float16)), [np.inf, np.nan, 0])


def test_subclasses_of_plain_values(path):
    Mode = enum.Enum("Mode", {"FAST": "fast"}, type=str)
    Best = collections.namedtuple("Best", "epoch loss")
    jo.save(path, {"modes": {Mode.FAST: Mode.FAST}, "seen": {"a": [1]}, "best": Best(3, 0.5)})
    run = jo.load(path, {"modes": None, "seen": collections.defaultdict(list), "best": Best(0, 0)})
    assert run["modes"] == {"fast": "fast"} and run["best"].epoch == 3
    assert (run["seen"]["a"], run["seen"]["b"]) == ([1], [])


def test_a_torch_module_loads_through_its_tensors(path):
    torch = pytest.importorskip("torch")
    saved, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    jo.save(path, {"model": saved.state_dict()})
    jo.load(path, {"model": other.state_dict()})
    assert torch.equal(saved.weight, other.weight)
