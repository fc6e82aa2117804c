"""The same episodes, written in each format as its own software lays them out."""

import sys

import datasets
import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecTransposeImage

from helpers import quick
from sb3_ext import Demonstrations
from toy_envs import IMAGE, MIXED, Clock, Noise
from traps import Trap

pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None")
#: The pole falls in some of these episodes, and the others reach the time limit.
LIMIT = 10


def cart():
    return gym.make("CartPole-v1", max_episode_steps=LIMIT)


@pytest.fixture(scope="module")
def demos():
    ends = Demonstrations.collect(lambda _: 1, cart(), 20, seed=0)
    fell = Demonstrations([one for one in ends if len(one) < LIMIT][:2])
    return fell + Demonstrations.collect(lambda state: int(state[3] > 0), cart(), 2, seed=0) + fell[:1]


@pytest.fixture(autouse=True)
def minari_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def flat(demos):
    columns = {name: np.concatenate([getattr(one, name) for one in demos]) for name in ("actions", "rewards")}
    columns["terminals"], columns["timeouts"] = (
        np.concatenate([getattr(one, name) for one in demos]) for name in ("terminations", "truncations")
    )
    columns["observations"] = np.concatenate([one.observations[:-1] for one in demos])
    return columns | {"next_observations": np.concatenate([one.observations[1:] for one in demos])}


def write_hdf5(path, columns):
    with h5py.File(path, "w") as file:
        file.update(columns)
    return path


def csv_text(demos):
    header = (
        "episode,obs_0,obs_1,obs_2,obs_3,action,reward,terminated,truncated,next_obs_0,next_obs_1,next_obs_2,next_obs_3"
    )
    rows = [
        [
            number,
            *one.observations[t].tolist(),
            one.actions[t],
            one.rewards[t],
            one.terminations[t],
            one.truncations[t],
            *one.observations[t + 1].tolist(),
        ]
        for number, one in enumerate(demos)
        for t in range(len(one))
    ]
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


def test_a_dataset_that_minari_recorded(tmp_path):
    collector = minari.DataCollector(cart())
    expected = Demonstrations.collect(lambda state: int(state[0] > 0), collector, 4, seed=0)
    dataset = collector.create_dataset("test/cart-v0")
    assert Demonstrations.load("test/cart-v0") == Demonstrations.load(tmp_path / "minari/test/cart-v0") == expected
    assert quick("DQfD", cart(), demonstrations=dataset).demonstrations == expected
    with pytest.raises(FileNotFoundError, match="minari download test/other-v0"):
        Demonstrations.load("test/other-v0")


@pytest.mark.parametrize("space", [MIXED, IMAGE])
def test_exporting_to_minari_loses_nothing(space):
    demonstrations = Demonstrations.collect(lambda _: 1, Noise(space), 2)
    assert demonstrations.to_minari("noise-v0", Noise(space)).total_steps == 10
    assert Demonstrations.load("noise-v0") == demonstrations


@pytest.mark.parametrize("folder", [False, True])
@pytest.mark.parametrize("with_rewards", [False, True])
def test_imitations_formats(demos, tmp_path, folder, with_rewards):
    names = {"obs": "observations", "acts": "actions"} | ({"rews": "rewards"} if with_rewards else {})
    columns = {theirs: [getattr(one, ours) for one in demos] for theirs, ours in names.items()}
    terminal = [True] * len(demos)  # It marks timeouts as terminal too.
    if folder:
        datasets.Dataset.from_dict(columns | {"terminal": terminal, "infos": [["{}"]] * len(demos)}).save_to_disk(
            tmp_path / "demos"
        )
    else:
        joined = {name: np.concatenate(parts) for name, parts in columns.items()}
        np.savez(
            tmp_path / "demos",
            **joined,
            terminal=terminal,
            indices=np.cumsum(list(map(len, demos)))[:-1],
            infos=np.array([Trap()]),
        )
    expected = demos if with_rewards else Demonstrations(vars(one) | {"rewards": None} for one in demos)
    assert Demonstrations.load(tmp_path / "demos", max_episode_steps=LIMIT) == expected
    if with_rewards:  # DQfD knows its env's time limit.
        buffer = quick("DQfD", cart(), demonstrations=tmp_path / "demos").replay_buffer
        assert Demonstrations.from_replay_buffer(buffer) == demos
    else:
        assert quick("BC", cart(), demonstrations=tmp_path / "demos").learn(8).num_timesteps == 8


def without_final_observations(demos):
    """A terminating step keeps its place, and a timeout's last step goes."""
    for one in demos:
        if one.terminations[-1]:
            yield vars(one) | {"observations": one.observations[[*range(len(one)), -2]]}
        else:
            yield {name: value[:-1] for name, value in one.arrays().items()} | {"truncations": one.truncations[1:]}


def test_d4rl(demos, tmp_path):
    columns = flat(demos)
    assert Demonstrations.load(write_hdf5(tmp_path / "whole.hdf5", columns)) == demos
    columns["rewards"], columns["terminals"] = (
        columns["rewards"][:, None],
        columns["terminals"][:, None].astype(np.float32),
    )
    for missing, expected in [
        ("timeouts", demos),
        ("next_observations", Demonstrations(without_final_observations(demos))),
    ]:
        path = write_hdf5(tmp_path / "part.h5", {name: values for name, values in columns.items() if name != missing})
        assert Demonstrations.load(path) == expected
    path = write_hdf5(tmp_path / "floats.h5", columns | {"actions": columns["actions"][:, None].astype(np.float32)})
    assert Demonstrations.from_replay_buffer(quick("DQfD", cart(), demonstrations=path).replay_buffer) == demos


def test_stable_baselines_2(demos, tmp_path):
    columns = flat(demos)
    starts = np.roll(columns["terminals"] | columns["timeouts"], 1)
    np.savez(
        tmp_path / "old",
        obs=columns["observations"],
        actions=columns["actions"][:, None],
        rewards=columns["rewards"],
        episode_starts=starts,
    )
    assert Demonstrations.load(tmp_path / "old.npz", LIMIT) == Demonstrations(without_final_observations(demos))

    np.savez(
        tmp_path / "two", obs=np.arange(6)[:, None], actions=np.zeros((6, 1), int), episode_starts=[1, 0, 0, 1, 0, 0]
    )
    two = Demonstrations.load(tmp_path / "two.npz")
    assert (two.n_transitions, [one.observations.tolist() for one in two]) == (6, [[0, 1, 2, 2], [3, 4, 5, 5]])


@pytest.mark.parametrize(
    "untidy",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.upper().replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t").replace("True", "1").replace("False", "0"),
        lambda text: "My demonstrations,,\n\n" + text.replace("\n", "\n,,,\n"),
        lambda text: text.replace("\n", "\n" * 500, 3),
        lambda text: text.replace("\n", f"\n{text.split()[0]}\n", 2),
        lambda text: text.replace(",", ", ").replace("obs_", "Obs ").replace("\n", ",a note\n"),
        lambda text: "\n".join(",".join(f'"{cell}"' for cell in line.split(",")[::-1]) for line in text.split()),
    ],
)
def test_csv_as_spreadsheets_save_it(demos, tmp_path, untidy):
    (tmp_path / "demos.csv").write_bytes(untidy(csv_text(demos)).encode())
    assert Demonstrations.load(tmp_path / "demos.csv") == demos


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "no header"),
        ("obs,action,terminated", "no steps"),
        ("obs,action\n1,2", "nothing says where episodes end"),
        ("obs,action,done\n1,2,1", "'done' is ambiguous"),
        ("obs,action,terminated,trunkated\n1,2,1,0", "Did you mean truncated"),
        ("obs_0,obs_2,action,terminated\n1,2,1,1", "without a gap"),
        ("obs,action,action,terminated\n1,2,1,1", "appears twice"),
        ("obs,action,terminated\n1,0,0\n1,left,1", "line 3: action is 'left', not a number"),
        pytest.param("obs,action,terminated\n" + "1,0,0\n\n" * 450 + "1,x,1", "line 902: action is 'x'", id="long"),
        ("obs,action,terminated\n1,0,maybe", "line 2: terminated is 'maybe'"),
        ("obs,action,terminated\n1,0,0\n1,0", "line 3 has 2 cells"),
        ("obs,action,terminated\n1,5,0,1", "line 2 has 4 cells"),
        ("obs;action;terminated\n1.234;0;0\n0,5;0;1", "'0,5' on line 3 is ambiguous"),
        ('obs,action,terminated\n"1,234",0,1', "'1,234' on line 2 is ambiguous"),
        ("obs,action,terminated\n1,0,1\n1,0,0\nnan,0,1", "episode 1: observations is NaN or infinite at step 1"),
        ("episode,obs,action\n1,0,0\n2,0,0\n1,0,0", "line 4: .* are not together"),
        ("step,obs,action,terminated\n0,0,0,0\n2,0,0,1", "line 3: step does not follow"),
    ],
)
def test_a_bad_csv_is_explained(tmp_path, text, message):
    (tmp_path / "demos.csv").write_text(text)
    with pytest.raises(ValueError, match=rf"demos\.csv: .*{message}"):
        Demonstrations.load(tmp_path / "demos.csv")


def test_bad_hdf5_files_are_explained(demos, tmp_path, monkeypatch):
    path, columns = tmp_path / "demos.hdf5", flat(demos)

    def refused(message):
        with pytest.raises(ValueError, match=rf"demos\.hdf5: .*{message}"):
            Demonstrations.load(path)

    write_hdf5(path, columns | {"rewards": columns["rewards"][1:]})
    refused(r"rewards must be \d+ rows")
    path.write_bytes(path.read_bytes()[:-100])
    refused("truncated file")
    write_hdf5(
        path, columns | {"rewards": h5py.ExternalLink(str(write_hdf5(tmp_path / "other.h5", columns)), "rewards")}
    )
    refused("rewards is a link")
    with h5py.File(path, "w") as file:
        for name in columns:
            file.create_dataset(name, (10**11,), "f8", chunks=True)
    refused("the limit is 64 GiB")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[hdf5\]"'):
        Demonstrations.load(path)


def test_a_damaged_hdf5_index_is_explained(demos, tmp_path):
    path = write_hdf5(tmp_path / "demos.hdf5", flat(demos))
    path.write_bytes(path.read_bytes().replace(b"TREE", b"TRXE"))
    with pytest.raises(ValueError, match=r"demos\.hdf5: it is damaged"):
        Demonstrations.load(path)


@pytest.mark.parametrize("fault", ["rows", "link", "space"])
def test_a_damaged_minari_dataset_is_explained_at_once(demos, tmp_path, fault):
    demos.to_minari("damaged-v0", cart())
    folder = tmp_path / "minari" / "damaged-v0" / "data"
    with h5py.File(folder / "main_data.hdf5", "r+") as file:
        if fault == "rows":
            file["episode_0/actions"].resize((10**9,))
        elif fault == "link":
            file["episode_0/more"] = h5py.ExternalLink("other.h5", "actions")
    if fault == "space":
        (folder / "metadata.json").write_text((folder / "metadata.json").read_text().replace("Discrete", "Diskrete"))
    with pytest.raises(ValueError, match={"rows": "rows at most", "link": "is a link", "space": "Diskrete"}[fault]):
        Demonstrations.load("damaged-v0")


def test_an_arrow_file_with_a_bad_offset_does_not_abort_the_process(tmp_path):
    columns = {"obs": [[0.0] * 78, [0.0] * 3], "acts": [[0] * 77, [0] * 2], "terminal": [True] * 2}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "demos")
    path = next((tmp_path / "demos").glob("*.arrow"))
    sound, damaged = (np.array([0, middle, 81], "<i4").tobytes() for middle in (78, 10**7))
    path.write_bytes(path.read_bytes().replace(sound, damaged))
    with pytest.raises(ValueError, match=r"Cannot read .*[Oo]ffset"):
        Demonstrations.load(tmp_path / "demos")


@pytest.mark.parametrize("name", ["indices", "terminal"])
def test_imitations_boundaries_must_be_numbers(name, tmp_path):
    arrays = {"obs": np.zeros(4), "acts": np.zeros(2), "indices": [1], "terminal": [True, True]}
    np.savez(tmp_path / "demos", **arrays | {name: np.zeros(len(arrays[name]), "i4,f4")})
    with pytest.raises(ValueError, match=f"{name} must hold numbers"):
        Demonstrations.load(tmp_path / "demos")


@pytest.mark.parametrize("buffer_size", [14, 100])
@pytest.mark.parametrize(
    "agent",
    [
        lambda *args, **kwargs: DQN("MlpPolicy", *args, **kwargs),
        lambda *args, **kwargs: quick("DoubleDQN", *args, **kwargs),
    ],
)
def test_replay_buffers_with_several_envs_and_wrap_around(agent, buffer_size):
    model = agent(
        DummyVecEnv([lambda: Clock(3), lambda: Clock(5, terminates=False)]), buffer_size=buffer_size, train_freq=1
    )
    demonstrations = Demonstrations.from_replay_buffer(model.learn(22).replay_buffer)
    found = sorted((one.observations[:, 1].tolist(), one.terminations[-1]) for one in demonstrations)
    whole, timed_out = ([0, 1, 2, 3], True), ([0, 1, 2, 3, 4, 5], False)
    earliest = [whole, whole, timed_out] if buffer_size == 100 else [([1, 2, 3], True), ([4, 5], False)]
    assert found == sorted([*earliest, whole, timed_out, ([0, 1, 2], False), ([0, 1], False)])


def test_box_actions_come_out_of_sb3s_buffer_unscaled():
    model, taken = SAC("MlpPolicy", Noise(action_space=spaces.Box(2, 10, (1,))), buffer_size=50), []
    model.learn(10, lambda local, _: taken.append(local["actions"][0]) or True)
    assert_allclose(
        np.concatenate([one.actions for one in Demonstrations.from_replay_buffer(model.replay_buffer)]),
        taken,
        rtol=1e-6,
    )


def test_slicing_joining_and_filtering(demos):
    assert demos[:2] + demos[2:] == demos
    assert demos[0] == demos[-1]
    assert_array_equal(demos.filter(min_return=LIMIT).returns, [LIMIT] * 2)
    with pytest.raises(ValueError, match="No episode has a return"):
        demos.filter(max_return=0)
    with pytest.raises(ValueError, match="episode 5: observations is of shape"):
        demos + Demonstrations.collect(lambda _: 0, Noise(), 1)


def load_csv(tmp_path, text, **options):
    (tmp_path / "log.csv").write_text(text, "utf-8")
    return Demonstrations.load(tmp_path / "log.csv", **options)


@pytest.mark.parametrize("ending", ["", ",,,,\n"])
@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("x,v,gear,gain,run", {"obs": ["x", "v"], "action": "gear", "reward": "gain", "episode": "run"}),
        ("X (m),v,action,reward,done", {"obs": ("x", "v"), "episode": ["done"]}),
        ("obs_x,obs_speed,action,reward,episode", None),
        ("state[0],state[1],Action,Reward (points),episodeId", None),
    ],
)
def test_csv_columns_named_for_what_they_measure(tmp_path, header, columns, ending):
    rows = "1,2,0,5,a\n3,4,1,6,a\n5,6,0,7,a\n"
    (one,) = load_csv(tmp_path, f"State of play, action log\n{header}\n{rows}{ending}", columns=columns)
    assert one.observations.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert (one.actions.tolist(), one.rewards.tolist()) == ([0, 1], [5, 6])


def test_named_parts_of_the_next_observation_follow_those_of_the_observation(tmp_path):
    text = "obs_x,obs_v,obs_v_next,next_obs_x,action,action_name,state,hit,won\n1,2,4,3,0,go,Ohio,no,yes"
    (one,) = load_csv(tmp_path, text, columns={"terminated": ["hit", "won"]})
    assert (one.observations.tolist(), one.terminations.tolist()) == ([[1, 2], [3, 4]], [True])


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("x,v,gear\n1,2,3", None, "no header with obs and action.*'x', 'v', 'gear'.*columns="),
        ("x,gear\n1,2", {"obs": ["x", "y"], "action": "gear"}, "no column 'y'.*'x', 'gear'"),
        ("x,gear\n1,2", {"obs": "x", "action": "gear"}, "where episodes end.*'x', 'gear'"),
        ("x,gear\n1,2", {"ob": "x"}, "keys among obs, next_obs"),
        ("obs,action,a,b\n1,2,3,4", {"reward": ["a", "b"]}, "rewards must be one column"),
        ('state,action,terminated\n"[1, 2]",0,0\n"[1]",0,1', None, r"line 3: state is '\[1\]', not a vector of 2"),
        ('state,action,terminated\n"[1, 2]",0,0\n,0,1', None, "line 3: state is '', not a vector of 2"),
        ("state,action,terminated\n[1 ... 2],0,1", None, "line 2: state is"),
        ("state;action;terminated\n[0,1 2,5];0;1", None, "line 2: .* need a decimal point"),
        ("obs,action,reward,terminated\n1,0,,0\n1,0,1,1", None, "line 2: reward is '', not a number"),
        ("obs,action,terminated\n,0,1", None, "line 2: obs is '', not a number"),
        ("obs;action;terminated\n35;0;0\n1.200;0;1", None, "'1.200' on line 3 is ambiguous"),
        ("obs,action,terminated\n1,0,2", None, "line 2: terminations must be true or false"),
        ('obs,action,terminated\n"1,200.5",0,0\n"1.200,5",0,1', None, "ambiguous"),
    ],
)
def test_bad_columns_and_cells_are_explained(tmp_path, text, columns, message):
    with pytest.raises(ValueError, match=message):
        load_csv(tmp_path, text, columns=columns)


def test_columns_are_refused_for_other_formats(demos, tmp_path):
    demos.save(tmp_path / "demos")
    with pytest.raises(ValueError, match="columns= is for CSV"):
        Demonstrations.load(tmp_path / "demos", columns={"obs": "x"})


@pytest.mark.parametrize("ending", ["", ",,,\n"])
@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("[0.1, 2.0]", [0.1, 2]),
        ("[0.1,2.0]", [0.1, 2]),
        ("[ 1.e-01 -2. ]", [0.1, -2]),
        ("[0.1\n 2. ]", [0.1, 2]),
        ("0.1 2.0", [0.1, 2]),
        ("(3, 4)", [3, 4]),
        ("(14, 10, False)", [14, 10, 0]),
        ("(np.int64(3), np.True_)", [3, 1]),
        ("array([0.1, 2. ], dtype=float32)", [0.1, 2]),
        ("[[1 2]\n [3 4]]", [[1, 2], [3, 4]]),
        ("tensor(3)", 3),
    ],
)
def test_a_vector_in_each_cell(tmp_path, cell, value, ending):
    (one,) = load_csv(tmp_path, "state,action,reward,terminated\n" + f'"{cell}",1,[2.],[ True]\n{ending}')
    assert (one.observations[0].tolist(), one.rewards.tolist(), one.terminations.tolist()) == (value, [2], [True])


@pytest.mark.parametrize(
    ("delimiter", "rewards"),
    [
        (",", '"1,200.5" "-1,234" 0.25'),
        (";", "1.200,5 -1.234 0,25"),
        (",", '"1.200,5" "-1.234,00" "0,25"'),
        ("\t", "1\u202f200,5 −1\xa0234 0,25"),
        (";", "1'200.5 -1'234 0.25"),
    ],
)
def test_thousands_separators(tmp_path, delimiter, rewards):
    rows = [
        ["obs", "action", "reward", "terminated"],
        *(["1", "0", reward, "1"] for reward in rewards.split(" ")),
    ]
    assert load_csv(tmp_path, "\n".join(map(delimiter.join, rows))).returns.tolist() == [1200.5, -1234, 0.25]


def test_optional_columns_left_empty(tmp_path):
    text = "episode,step,obs,action,reward,next_obs,action_mask,terminated,truncated\n,,1,0,,,,,\n,,2,1,,,,TRUE,\n"
    assert load_csv(tmp_path, text) == load_csv(tmp_path, "obs,action,terminated\n1,0,0\n2,1,1")


def test_a_time_limit_ends_episodes_where_no_timeout_is_marked(demos, tmp_path):
    columns = {name: values for name, values in flat(demos).items() if name not in ("timeouts", "next_observations")}
    expected = Demonstrations(without_final_observations(demos))
    assert Demonstrations.load(write_hdf5(tmp_path / "demos.h5", columns), max_episode_steps=LIMIT) == expected
    text = "step,obs,action\n" + "".join(f"{row % 3},{row},0\n" for row in range(6))
    assert [one.observations.tolist() for one in load_csv(tmp_path, text, max_episode_steps=3)] == [
        [0, 1, 2],
        [3, 4, 5],
    ]


def test_minaris_tuple_observations_are_read_by_step():
    collector, seen = minari.DataCollector(gym.make("Blackjack-v1")), []
    for seed in range(20):
        seen.append([collector.reset(seed=seed)[0]])
        over = False
        while not over:
            observation, _, over, _, _ = collector.step(int(seen[-1][-1][0] < 17))
            seen[-1].append(observation)
    dataset = collector.create_dataset("cards-v0")
    demonstrations = Demonstrations.load("cards-v0")
    assert 2 in map(len, demonstrations)  # Three observations of three parts each.
    assert [list(map(tuple, one.observations)) for one in demonstrations] == seen
    assert Demonstrations.from_episodes(dataset.iterate_episodes()) == demonstrations
    exported = demonstrations.to_minari("again-v0", "Blackjack-v1")
    assert [list(zip(*one.observations, strict=True)) for one in exported.iterate_episodes()] == seen


def test_what_goes_to_minari_lies_in_its_spaces(demos, tmp_path):
    dataset = load_csv(tmp_path, csv_text(demos)).to_minari("cart-v0", cart())
    assert all(map(dataset.observation_space.contains, dataset[0].observations))
    env = Noise(IMAGE)
    channels_first = Demonstrations.collect(lambda _: 0, VecTransposeImage(DummyVecEnv([lambda: env])), 1)
    assert all(map(IMAGE.contains, channels_first.to_minari("image-v0", env)[0].observations))
    stray = Demonstrations([vars(demos[0]) | {"observations": demos[0].observations + np.array([5, 0, 0, 0])}])
    with pytest.raises(ValueError, match=r"episode 0: observations hold [45].* outside"):
        stray.to_minari("stray-v0", cart())
    wide = spaces.Box(-9, 9, (4,), np.float64)
    assert stray.to_minari("stray-v0", cart(), observation_space=wide).observation_space == wide


#: A terminated episode and a truncated one, in a world where state s forbids action s % 3.
MASKED = {"observations": [0, 1, 3, 4], "next_observations": [1, 2, 4, 5], "actions": [1, 2, 2, 0], "rewards": [1] * 4}
MASKED |= {"terminals": [0, 1, 0, 0], "timeouts": [0, 0, 0, 1]}


def masks_of(states):
    return (np.arange(3) != np.array(states)[:, None] % 3).tolist()


@pytest.mark.parametrize("with_next", [False, True])
@pytest.mark.parametrize("form", ["d4rl", "columns", "cell"])
def test_masks_in_flat_formats(tmp_path, form, with_next):
    masks = {"action_mask": masks_of(MASKED["observations"])}
    masks |= {"next_action_mask": masks_of(MASKED["next_observations"])} if with_next else {}
    if form == "d4rl":
        columns = MASKED | {f"infos/{name}": np.array(values, np.int8) for name, values in masks.items()}
        loaded = Demonstrations.load(write_hdf5(tmp_path / "log.h5", columns))
    else:
        parts = {f"{name}_{at}": [row[at] for row in values] for name, values in masks.items() for at in range(3)}
        columns = MASKED | (parts if form == "columns" else masks)
        rows = [columns, *zip(*columns.values(), strict=True)]
        loaded = load_csv(tmp_path, "\n".join(";".join(map(str, row)) for row in rows))
    # Without its final mask, a timeout's last step could bootstrap from an illegal action.
    expected = (
        [masks_of([0, 1, 2]), masks_of([3, 4, 5])] if with_next else [[*masks_of([0, 1]), [True] * 3], masks_of([3, 4])]
    )
    assert [one.action_masks.tolist() for one in loaded] == expected


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_masks_in_minaris_infos(data_format):
    collector = minari.DataCollector(gym.make("Taxi-v4", max_episode_steps=4), record_infos=True)
    masks = [collector.reset(seed=0)[1]["action_mask"]]
    masks += [collector.step(int(masks[-1].argmax()))[4]["action_mask"] for _ in range(4)]
    collector.create_dataset("taxi-v0")
    demonstrations = Demonstrations.load("taxi-v0")
    assert_array_equal(demonstrations[0].action_masks, masks)
    dataset = demonstrations.to_minari("again-v0", "Taxi-v4", data_format=data_format)
    assert_array_equal(dataset[0].infos["action_mask"], masks)
    assert Demonstrations.load("again-v0") == demonstrations


def test_minaris_infos_with_a_mask_for_each_choice():
    env = Noise(action_space=spaces.MultiDiscrete([2, 3]))
    (one,) = Demonstrations.collect(lambda _: [0, 1], env, 1)
    infos = {"action_mask": (np.tile([1, 0], (6, 1)), np.tile([0, 1, 1], (6, 1)))}
    minari.create_dataset_from_buffers(
        "parts-v0", [minari.data_collector.EpisodeBuffer(**one.arrays(), infos=infos)], env
    )
    assert_array_equal(Demonstrations.load("parts-v0")[0].action_masks, [[1, 0, 0, 1, 1]] * 6)


def test_probabilities_in_every_format_that_can_hold_them(tmp_path):
    (tmp_path / "log.csv").write_text("obs,action,reward,action_prob,terminated\n0,1,1,0.25,0\n1,0,1,0.5,1\n")
    log = Demonstrations.load(tmp_path / "log.csv")
    assert (log[0].actions.tolist(), log[0].probabilities.tolist()) == ([1, 0], [0.25, 0.5])
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(observations=[0, 1], actions=[1, 0], rewards=[1, 1], terminals=[0, 1])
        file["infos/action_log_probs"] = np.log([0.25, 0.5])
    assert Demonstrations.load(tmp_path / "log.h5") == log
    log.to_minari("chances-v0", "FrozenLake-v1", description="", algorithm_name="scripted")
    assert Demonstrations.load("chances-v0") == log
    (tmp_path / "log.csv").write_text("obs,action,probability,terminated\n0,1,25,1\n")
    with pytest.raises(ValueError, match=r"episode 0: probabilities must lie in \(0, 1\], but step 0 has 25"):
        Demonstrations.load(tmp_path / "log.csv")
