"""Files that each format version wrote still open, whole."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sb3_ext
from helpers import DEEP, TABULAR, quick
from sb3_ext import Demonstrations, DQfD
from sb3_ext.common.checks import FORMAT_VERSION
from stored_files import ROOT, behavior_of, contents_of, make_env

VERSIONS = [f"v{version}" for version in range(1, FORMAT_VERSION + 1)]
MODELS = [f"{path.parent.name}/{path.stem}" for path in sorted(ROOT.glob("*/*.zip"))]


def assert_as_stored(version, owner, found):
    with np.load(ROOT / version / "expected.npz") as file:
        expected = {key.partition(":")[2]: file[key] for key in file if key.startswith(f"{owner}:")}
    assert expected.keys() == found.keys()
    for key, value in expected.items():
        assert_allclose(found[key], value, rtol=1e-4, atol=1e-5, err_msg=key)


def test_every_agent_has_a_file_of_the_present_format():
    assert {f"v{FORMAT_VERSION}/{name}" for name in DEEP + TABULAR} <= set(MODELS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stored", MODELS)
def test_a_model_acts_as_it_did_and_learns_on(stored):
    version, name = stored.split("/")
    model = getattr(sb3_ext, name).load(ROOT / stored, make_env(), device="cpu")
    assert_as_stored(version, name, behavior_of(model))
    if name in ("BC", "DQfD"):
        assert model.demonstrations == Demonstrations.load(ROOT / version / "demonstrations.npz")
    before = model.num_timesteps
    assert model.learn(30, reset_num_timesteps=False).num_timesteps > before


@pytest.mark.parametrize("version", VERSIONS)
def test_a_buffer_keeps_its_windows_and_priorities(version):
    model = DQfD.load(ROOT / version / "DQfD", make_env(), device="cpu")
    model.load_replay_buffer(ROOT / version / "buffer")
    assert_as_stored(version, "buffer", contents_of(model.replay_buffer))
    model.learn(30, reset_num_timesteps=False)


@pytest.mark.parametrize("version", VERSIONS)
def test_demonstrations_keep_every_field(version):
    demos = Demonstrations.load(ROOT / version / "demonstrations.npz")
    assert len(demos) == 3
    for index, episode in enumerate(demos):
        assert_as_stored(version, f"episode {index}", episode.arrays())


def test_a_buffer_from_a_later_release_is_refused(tmp_path):
    model = quick("Retrace", make_env())
    model.replay_buffer.format_version += 1
    (tmp_path / "buffer.pkl").write_bytes(pickle.dumps(model.replay_buffer))
    with pytest.raises(ValueError, match="Upgrade"):
        model.load_replay_buffer(tmp_path / "buffer.pkl")
