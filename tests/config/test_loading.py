import json

import pytest
import yaml

from msml import MSMLError
from msml.config import load_config
from msml.config.loading import RECIPES


def load(tmp_path, text, *overrides):
    path = tmp_path / "my.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(path, overrides)


def test_numbers_in_scientific_notation_are_floats(tmp_path):
    config = load(tmp_path, "train: {lr: 1e-4, weight_decay: 5e-5}\nhead: {options: {m: 5e-1}}")
    assert (config.train.lr, config.train.weight_decay) == (0.0001, 0.00005)
    assert config.head.options == {"m": 0.5}
    assert load_config("demo", ["train.lr=3E-2"]).train.lr == 0.03


def test_a_leading_zero_is_not_octal_and_stays_in_text(tmp_path):
    config = load(tmp_path, "train: {epochs: 010, milestones: [08, 011]}\ndata: {root: 007}")
    assert (config.train.epochs, config.train.milestones, config.data.root) == (10, [8, 11], "007")
    assert load_config("demo", ["seed=010"]).seed == 10


def test_a_stored_config_may_hold_a_retired_key(tmp_path):
    assert load(tmp_path, "distillation: {cuda_graph: true}") == load(tmp_path, "seed: 0")


def test_reads_the_same_however_it_was_saved(tmp_path):
    plain = load(tmp_path, "train:\n  optimizer: adamw\nhead:\n  kind: cosface\n")
    saved = "\ufeff\r\ntrain:\r\n\r\n  optimizer: AdamW \r\nhead:\r\n  kind: CosFace"
    assert load(tmp_path, saved) == plain


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {lr: fast}", "train.lr is 'fast'"),
        ("train: {lr: yes}", "train.lr is True"),
        ("train: {lr: .nan}", "train.lr is nan"),
        ("train: {batch_size: 1}", "train.batch_size is 1"),
        ("train: {epoch: 3}", "no setting 'train.epoch'. Did you mean 'epochs'"),
        ("train: 3", "train is 3, but should be a section"),
        ("seed: 1\nseed: 2", "line 2 .* 'seed' is set twice"),
        ("train:\n\tlr: 1", "line 2 is not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("", "not a config"),
        ("seed: 1".encode("utf-16"), "Save it again as UTF-8"),
        ("extends: my.yaml", "extends itself"),
        ("format_version: 2", "format_version is 2"),
        ("head: {kind: none}", "distillation.teacher must be init or a MODEL"),
        ("model: {masking: {identity_start: true}}", "needs activation tanh"),
        ("model: {masking: {identity_start: true, activation: tanh, skip: false}}", "and skip"),
        ("model: {masking: {sees_map: false, sees_features: false}}", "sees_features or sees_map"),
        ("train: {minutes: 1:30}", "train.minutes is '1:30'"),
        ("train: {device: mps}", "train.device is 'mps'"),
        pytest.param("a: " + "[" * 5000, "nested over 32 levels", id="deep"),
        ("a: &a [*a]", "over 100,000 values"),
        pytest.param(
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "over 100,000 values",
            id="aliases",
        ),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(MSMLError, match=message) as caught:
        load(tmp_path, text)
    assert "my.yaml" in str(caught.value)


def test_extending_merges_sections_but_replaces_a_mix_and_another_heads_options(tmp_path):
    text = "extends: ms1m\ntrain: {lr: 0.5}\nhead: {kind: adacos}\nocclusion: {mix: {hand: 1}}"
    config = load(tmp_path, text)
    assert (config.train.lr, config.train.milestones) == (0.5, [10, 16, 21])
    assert (config.head.options, config.occlusion.mix) == ({}, {"hand": 1})


def test_overrides():
    config = load_config(
        "ms1m",
        [
            *("head.options.m=0.3", "head.kind=cosface", "data.root=007 #1"),
            *("data.validation=a.bin", "occlusion.mix.hand=2", "train.compile=false"),
        ],
    )
    assert config.head.options == {"m": 0.3}
    assert (config.data.root, config.data.validation) == ("007 #1", ["a.bin"])
    assert (config.occlusion.mix["hand"], config.occlusion.mix["scarf"]) == (2, 1)
    assert config.train.compile is False
    for override, message in {"lr": "KEY=VALUE", "train.lr.x=1": "'lr' is a value"}.items():
        with pytest.raises(MSMLError, match=message):
            load_config("ms1m", [override])


def test_an_unknown_recipe_lists_the_known_ones():
    with pytest.raises(MSMLError, match=r"Did you mean 'demo'.*ms1m"):
        load_config("dmeo")


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_survives_being_saved_with_its_run(recipe, tmp_path):
    config = load_config(recipe.stem)
    assert load(tmp_path, yaml.safe_dump(config.model_dump(mode="json"))) == config


@pytest.mark.parametrize(("recipe", "clean"), [("ms1m", 0.8 / 7), ("webface", 0.4 + 0.4 / 7)])
def test_the_published_mixes(recipe, clean):
    mix = load_config(recipe).occlusion.mix
    assert mix["rendered"] / sum(mix.values()) == pytest.approx(0.2)
    assert mix["none"] / sum(mix.values()) == pytest.approx(clean)


def test_takes_the_published_trainers_config(tmp_path, parity):
    def published(case):
        values = json.loads((parity / f"models/{case}.json").read_text())["config_yaml"]
        return load(tmp_path, yaml.safe_dump(values))

    config = published("msml-r50-add")
    assert (config.model.backbone, config.model.masking.stages) == ("iresnet50", [1, 3])
    assert (config.head.kind, config.head.options["m"]) == ("cosface", 0.48)
    assert (config.train.lr, config.train.epochs, config.train.milestones) == (0.01, 40, [9, 24])
    config = published("msml-lightcnn29")
    assert (config.head.kind, config.head.options, config.train.lr) == ("softmax", {}, 0.008)


def test_a_checkouts_path_to_a_recipe_works_elsewhere_but_not_past_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("configs/ms1m.yaml") == load_config("ms1m")
    (tmp_path / "configs").mkdir()
    with pytest.raises(MSMLError, match="no config file or recipe"):
        load_config("configs/ms1m.yaml")
